"""What passes between the agent and a supervisor.

A supervisor may outlive several versions of the agent, so the files here only ever gain fields
that have defaults.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar

from instance_manager.common.files import write_private
from instance_manager.common.procfs import read_small

CANNOT_START: Final = 126
NOT_FOUND: Final = 127
# What a supervisor writes to the agent's pipe once the command runs. If the node kept it from
# starting the command, it writes the error's number instead.
BEGAN: Final = b"!"
# It rises when supervisors learn a new order. The first release's is 0.
SUPERVISOR_VERSION: Final = 3
# The first version that has tasks; see task_protocol.py.
TASKS_VERSION: Final = 2
# A line to the supervisor that starts with this gives a new time limit and grace period.
NEW_LIMITS: Final = "\0limits"
# This one gives the start and the time limit of the replica's lead part.
LEAD_TIMER: Final = "\0lead"


class Container(NamedTuple):
    """The container that an attempt's command runs in. Paths are the node's, unless said."""

    runtime: str
    image_file: str
    # Made for it, to hold what it writes outside its mounts. The agent deletes it.
    folder: str
    has_gpus: bool
    # Each is a source, a target in the container, and whether it is read-only.
    mounts: Sequence[tuple[str, str, bool]]
    # Where sources may lead, and what no mount may show. These paths have no links in them.
    allowed: Sequence[str]
    hidden: Sequence[str] = ()
    # The image's PATH and LD_LIBRARY_PATH.
    image_paths: Mapping[str, str] = {}
    # The image's folder to start in, or "" for the job's.
    image_working_dir: str = ""


class Interactive(NamedTuple):
    """How a task is connected to its client, as in the message of that name."""

    stdin: bool = False
    tty: bool = False
    rows: int = 0
    columns: int = 0
    detach_seconds: float = 0


class WarnSignal(NamedTuple):
    """A signal that is due some time before the limit. `to` is as in SignalRequest."""

    number: int
    to: str
    lead_seconds: float


class ExecSpec(NamedTuple):
    """Everything that a supervisor needs to run an attempt's command.

    It holds secrets, so it travels in memory and is never written to disk.
    """

    folder: str
    command: list[str]
    variables: dict[str, str]
    working_dir: str
    scratch_dir: str
    # The user, group and further groups to switch to; None keeps the agent's own.
    account: tuple[int, int, list[int]] | None
    mark: int
    time_limit_seconds: float
    grace_seconds: float
    log_cap_bytes: int
    working_dir_required: bool = False
    # The agent can read an exit record from the supervisor's memory; see StartRecord.
    agent_reads_memory: bool = False
    # None keeps the agent's own.
    umask: int | None = None
    # Each is a variable, a path, and the value to use if the account cannot reach that path. An
    # empty value unsets the variable.
    fallbacks: Sequence[tuple[str, str, str]] = ()
    # The folder of the cgroup that the command runs in; "" for none. The supervisor stays outside.
    group: str = ""
    # How readily the kernel kills it when the machine is out of memory. None keeps the agent's.
    oom_score_adj: int | None = None
    # After its trip through JSON, this is a list of the fields.
    container: Container | None = None
    # Set if clients may attach to the command. It too arrives as a list.
    interactive: Interactive | None = None
    # The file that gets a copy of the output. The supervisor adds its descriptors for the writer.
    output_file: str = ""
    output_ends: Sequence[int] = ()
    # The same for standard error, which then has a pipe of its own.
    error_file: str = ""
    error_ends: Sequence[int] = ()
    truncate: bool = False
    # It too arrives as a list.
    warn_signal: WarnSignal | None = None
    # As in Assignment.
    holds_only: bool = False


class StartRecord(NamedTuple):
    """Says when an attempt started, and as which processes.

    The supervisor writes it before the command can run. Each process is a PID and a start time, as
    in ProcessId.
    """

    at: float
    supervisor: tuple[int, int]
    command: tuple[int, int]
    # The supervisor's descriptor of a file in memory, which holds the exit record for as long as
    # the disk refuses it.
    exit_descriptor: int | None = None
    supervisor_version: int = 0


class ExitRecord(NamedTuple):
    """Says how an attempt ended. It is written once the whole process tree is gone.

    The fields are those of the Exit message, and then what the supervisor counted of its usage.
    """

    at: float
    code: int | None = None
    reason: str = ""
    timed_out: bool = False
    # None if the supervisor is too old to say.
    unprompted: bool | None = None
    node_fault: bool = False
    permanent: bool = False
    # None if it never ran, or the supervisor is too old to say.
    cpu_seconds: float | None = None
    # That of its largest process, unless it ran out of memory.
    peak_memory_bytes: int | None = None


_Saved = TypeVar("_Saved")


def save(path: Path, value: Any) -> None:
    """Write a named tuple durably."""
    write_private(path, encode(value))


def encode(value: Any) -> bytes:
    return json.dumps(value._asdict()).encode()


def load(path: Path, kind: type[_Saved]) -> _Saved | None:
    """Read a named tuple, or return None if the file is missing or damaged. Fields that a newer
    version added are left out."""
    try:
        fields = json.loads(read_small(path))
        return kind(**{name: fields[name] for name in kind.__annotations__ if name in fields})
    except (FileNotFoundError, ValueError, TypeError):
        return None


class _Inside:
    """A path in an attempt's folder. It is joined when used, as most callers want only one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "AttemptFolder", _: object = None) -> Path:
        return folder.path / self._name


class AttemptFolder:
    """The paths of one attempt's files, which the agent and the supervisor share."""

    # A FIFO that the supervisor alone reads. Whether it has a reader tells whether the
    # supervisor lives, and a line written to it is the reason to stop, so no PID is involved.
    control = _Inside("control")
    # Where the supervisor takes requests for its tasks.
    socket = _Inside("tasks")
    start = _Inside("start.json")
    exit_record = _Inside("outcome.json")
    record = _Inside("record.json")
    # The agent's last UsageTotals, once it has ended.
    usage = _Inside("usage.json")
    # Says that it ran in a scratch folder, which was empty at its end and is gone.
    used_scratch = _Inside("used-scratch")

    def __init__(self, path: Path) -> None:
        self.path = path
