"""GPUs that are held for the caller's own use."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

from instance_manager.common.errors import GimError, Unavailable, WrongState
from instance_manager.v1.workload_pb2 import Workload

_RENEWALS_PER_TERM: Final = 4


@dataclass(frozen=True)
class Lease:
    id: str
    node: str
    gpu_uuids: tuple[str, ...]
    # Set if the lease is cancelled, evicted or expires while it is held. Stop using the GPUs.
    lost: threading.Event


def lease_of(workload: Workload, lost: threading.Event) -> Lease:
    if workload.HasField("outcome"):
        raise WrongState(f"lease {workload.id} ended before it got its GPUs: {workload.reason}")
    part = workload.replicas[0].parts[0]
    return Lease(workload.id, part.node, tuple(gpu.uuid for gpu in part.claim.gpus), lost)


@contextlib.contextmanager
def renewing(renew: Callable[[float], Workload], term: float) -> Iterator[threading.Event]:
    """Call `renew`, with a time-out, well within each term. Yields the event of having lost."""
    done, lost = threading.Event(), threading.Event()
    pause = term / _RENEWALS_PER_TERM

    def keep() -> None:
        while not lost.is_set() and not done.wait(pause):
            try:
                if renew(pause).HasField("outcome"):
                    lost.set()
            except Unavailable:
                continue  # A server that comes back restarts the timer.
            except (GimError, ValueError):  # The latter, if the client has been closed.
                lost.set()

    threading.Thread(target=keep, name="gim-lease", daemon=True).start()
    try:
        yield lost
    finally:
        done.set()
