"""What a command says while it waits for a job, and once that has ended."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from instance_manager.cli.output.render import say
from instance_manager.common.errors import GimError

if TYPE_CHECKING:
    from instance_manager.client.client import Client
    from instance_manager.v1.workload_pb2 import Workload


TIMED_OUT: Final = 124  # This is the exit code that timeout(1) uses.
_QUIET_WAIT_SECONDS: Final = 1.5
_PULL_POLL_SECONDS: Final = 5.0


def label(workload: "Workload") -> str:
    from instance_manager.cli.output.formatting import enum_field

    return f"{enum_field(workload.spec, 'kind')} {workload.id}"


def exit_code_of(finished: "Workload") -> int:
    """Also says why, if it did not succeed."""
    from instance_manager.cli.output.attempts import first_failure
    from instance_manager.cli.output.formatting import outcome

    if finished.state != finished.SUCCEEDED:
        say(outcome(finished))
    if finished.state == finished.FAILED and (failure := first_failure(finished)):
        say(f"failed first: {failure}")
    if any(replica.exit.timed_out for replica in finished.ended):
        return TIMED_OUT
    return finished.exit_code or int(finished.state != finished.SUCCEEDED)


@contextlib.contextmanager
def saying_why_it_waits(client: "Client", workload: "Workload") -> Iterator[None]:
    """Say once why it has not started and, if it has an image or an upload, how fetching goes."""
    done = threading.Event()

    def tell() -> None:
        said, pause = "", _QUIET_WAIT_SECONDS
        with contextlib.suppress(GimError):
            while not done.wait(pause):
                current = client.show(workload)
                is_news = not said or (current.state == current.STARTING and current.reason != said)
                if current.reason and is_news and not current.HasField("outcome"):
                    say(f"{label(workload)} is waiting: {(said := current.reason)}")
                if (
                    not (current.spec.image or current.spec.upload)
                    or current.state == current.RUNNING
                ):
                    return
                pause = _PULL_POLL_SECONDS

    teller = threading.Thread(target=tell)
    teller.start()
    try:
        yield
    finally:
        done.set()
        teller.join()
