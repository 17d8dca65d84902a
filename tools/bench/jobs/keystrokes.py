"""How quickly a key shows in `gim run -it`: from the user's terminal through the client, the
server, the agent and the supervisor to a program, and back."""

import contextlib
import statistics
import time

from tests.support.terminals import Terminal
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site

# The program echoes, rather than the terminal, as a shell or an editor does.
ECHO = ["sh", "-c", "stty raw -echo; echo ready; exec cat"]


def echo_ms(user):
    time.sleep(0.02)  # A typist leaves every process time to fall asleep.
    start = time.perf_counter()
    user.type("x")
    user.expect("x")
    return 1000 * (time.perf_counter() - start)


def measure(quick: bool) -> list[Row]:
    with scratch_site() as site:
        site.server()
        site.agent("a")
        with contextlib.closing(Terminal(site, "run", "-it", "--", *ECHO)) as user:
            user.expect("ready")
            median = statistics.median(echo_ms(user) for _ in range(100 if quick else 500))
    return [at_most("A keystroke's echo in `gim run -it`, median", median, "limit", 10, "ms")]


if __name__ == "__main__":
    main(measure)
