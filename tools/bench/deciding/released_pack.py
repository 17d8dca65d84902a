"""The first release's own `scheduling` benchmark, run one batch at a time between ours."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.release import export_release, variables_to_run

# Its placements a CPU-second on 1,213 nodes, in a normal spell of the machine and in a slow one.
NORMAL_RATE, SLOW_RATE = 8_300, 5_500

_IN_RELEASE = """
import sys
from tools.bench import scheduling

def commit_in_turn(*arguments, commit=scheduling.commit_steps):
    print(flush=True)
    sys.stdin.readline()
    return commit(*arguments)

scheduling.commit_steps = commit_in_turn
for line in sys.stdin:
    copies, seed = map(int, line.split())
    print(scheduling.placements_per_second(copies, scheduling.BATCH, seed), flush=True)
"""


class ReleasedPack:
    """The release's process, which works only while this one waits for it."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.rate = 0.0  # It is 0 until the run is over.

    def start(self, copies: int, seed: int) -> None:
        self._ask(f"{copies} {seed}")

    def step(self) -> None:
        if not self.rate:
            self._ask("")

    def finish(self) -> float:
        while not self.rate:
            self.step()
        return self.rate

    def _ask(self, line: str) -> None:
        print(line, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            sys.exit("The release's benchmark failed; see above.")
        self.rate = float(answer.strip() or 0)


@contextlib.contextmanager
def released_pack():
    """Meanwhile both processes keep to one core, as the cores' speeds can differ."""
    with contextlib.ExitStack() as stack:
        code = Path(stack.enter_context(tempfile.TemporaryDirectory()), "released")
        export_release(code, "tools")
        stack.callback(os.sched_setaffinity, 0, cores := os.sched_getaffinity(0))
        os.sched_setaffinity(0, {max(cores)})
        process = subprocess.Popen(
            [sys.executable, "-c", _IN_RELEASE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | variables_to_run(code),
        )
        yield ReleasedPack(stack.enter_context(process))
