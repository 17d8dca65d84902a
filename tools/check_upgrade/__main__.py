"""Upgrade a live fleet from the first release to this checkout, and check that its work carries on.

    python -m tools.check_upgrade

The release comes from git, and runs on the same interpreter and libraries as the checkout. Every
server, agent and job is a real process. Each scenario is a module whose STEPS share one new fleet.
To cover a new feature, write a function that takes the fleet, and list it at the point of the
upgrade where it matters.
"""

import signal
import tempfile
import time
from pathlib import Path

from tools.check_upgrade import in_place, in_turn, rolling
from tools.check_upgrade.fleet import TIMEOUT_SECONDS, new_fleet
from tools.release import export_release

SCENARIOS = (rolling, in_turn, in_place)


def _time_out(*_: object) -> None:
    raise TimeoutError("the step did not finish in time")


def main() -> None:
    # Some calls, such as following a log, would wait for ever on a broken fleet.
    signal.signal(signal.SIGALRM, _time_out)
    with tempfile.TemporaryDirectory(prefix="gim-upgrade-", ignore_cleanup_errors=True) as scratch:
        released = Path(scratch).resolve() / "released"
        export_release(released)
        for scenario in SCENARIOS:
            print(scenario.__doc__, flush=True)
            with new_fleet(released) as fleet:
                for step in scenario.STEPS:
                    began = time.monotonic()
                    signal.alarm(4 * TIMEOUT_SECONDS)
                    step(fleet)
                    signal.alarm(0)
                    words = step.__name__.replace("_", " ")
                    print(f"  ok {time.monotonic() - began:4.1f}s  {words}", flush=True)


if __name__ == "__main__":
    main()
