"""Building an ExecSpec from an assignment: choosing the account, the variables and the ports."""

import contextlib
import os
import pwd
import socket
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Final

from instance_manager.agent.runtime.shares import jax_variables
from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.agent.runtime.supervisor_protocol import ExecSpec, Interactive, WarnSignal
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import PermissionDenied
from instance_manager.common.workloads.signals import number_here, target_name
from instance_manager.common.workloads.variables import OWN_VARIABLES, listing, users_variables
from instance_manager.v1 import workload_pb2
from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.node_pb2 import Gpu
from instance_manager.v1.workload_pb2 import Environment

_STANDARD_PATH: Final = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Programs make these folders as they need them, by default under HOME.
_FOLDERS_IN_HOME: Final = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")


def takes_only_admins(settings: AgentSettings) -> bool:
    return os.geteuid() != 0 and not settings.allow_users


def check_owner(assignment: Assignment, settings: AgentSettings) -> None:
    if takes_only_admins(settings) and not assignment.owner_is_admin:
        raise PermissionDenied(
            "this node's agent runs work under its own account, so it takes only admins' work; "
            "run the agent as root, or let it allow users"
        )


def build_exec_spec(
    assignment: Assignment,
    record: AttemptRecord,
    folder: Path,
    gpu_indexes: Mapping[str, int],
    settings: AgentSettings,
    gpus: Iterable[Gpu] = (),
) -> ExecSpec:
    """Describe how to run the assignment on this node.

    It blocks while accounts are looked up, and raises PermissionDenied if the owner has none here.
    """
    account = account_of(assignment)
    switch = switch_to(account)
    environment = assignment.environment
    inherited = inherited_variables(environment)
    defaults = _default_variables(account, switched=bool(switch))
    # These override the user's.
    own = {
        **{name: environment.variables[name] for name in assignment.own_variables},
        **{
            name: str(port)
            for names, port in zip(assignment.port_variables, record.ports, strict=True)
            for name in names.split()
        },
        **gpu_variables(
            record.gpus, gpu_indexes if assignment.gpu_indexes or need_indexes(record.gpus) else {}
        ),
    }
    variables = {**inherited, **environment.variables, **own}
    if "gpus" in settings.isolate:
        totals = {gpu.uuid: gpu.memory_bytes + settings.gpu_reserve_bytes for gpu in gpus}
        defaults |= jax_variables(record.gpus, totals, variables)
    own |= {name: value for name, value in defaults.items() if name not in variables}
    fallbacks = _fallbacks(inherited, account)
    replaced = [(name, value) for name, _, value in fallbacks if value != inherited[name]]
    variables |= own | {OWN_VARIABLES: listing([*own.items(), *replaced])}
    is_submitter = environment.umask_uid == (switch[0] if switch else os.geteuid())
    working_dir = environment.working_dir
    if assignment.upload:
        working_dir = str(Path(record.scratch_dir, folder_in_upload(assignment)))
    # A job whose kept files were put in its working folder must not fall back on an empty one.
    keeps_there = assignment.keep and not record.made_scratch_dir()
    return ExecSpec(
        folder=str(folder),
        command=list(assignment.command),
        variables=variables,
        working_dir=working_dir,
        working_dir_required=environment.working_dir_required
        or bool(assignment.upload or keeps_there),
        scratch_dir=record.scratch_dir,
        account=switch,
        mark=record.mark,
        time_limit_seconds=assignment.time_limit_seconds,
        grace_seconds=assignment.grace_seconds,
        log_cap_bytes=settings.log_cap_bytes,
        agent_reads_memory=True,
        umask=environment.umask if is_submitter and environment.HasField("umask") else None,
        fallbacks=fallbacks,
        output_file=assignment.output,
        # One pipe keeps the order of what goes to one file.
        error_file=assignment.error if assignment.error != assignment.output else "",
        truncate=assignment.truncate,
        holds_only=assignment.holds_only,
        warn_signal=_warn_signal_of(assignment) if assignment.HasField("warn_signal") else None,
        group=record.group,
        interactive=interactive_of(assignment.interactive)
        if assignment.HasField("interactive")
        else None,
        oom_score_adj=_oom_score_adj(settings.isolate, record.memory_bytes),
    )


def interactive_of(wanted: workload_pb2.Interactive) -> Interactive:
    size = wanted.size
    return Interactive(wanted.stdin, wanted.tty, size.rows, size.columns, wanted.detach_seconds)


def _warn_signal_of(assignment: Assignment) -> WarnSignal:
    signal, lead = assignment.warn_signal.signal, assignment.warn_signal.lead_seconds
    return WarnSignal(number_here(signal.name), target_name(signal), lead)


def folder_in_upload(assignment: Assignment) -> str:
    """Where the command starts in its copy. Where its submitter merely stood does not count."""
    environment = assignment.environment
    return environment.working_dir if environment.working_dir_required else ""


def scratch_place(chosen: Path | None) -> str:
    return str(chosen or tempfile.gettempdir())


def new_scratch_dir(attempt_id: str, place: Path | None = None) -> str:
    """Name a scratch folder. It is made only if the attempt needs it."""
    return f"{scratch_place(place)}/gim-{attempt_id}-{os.urandom(4).hex()}"


def need_indexes(uuids: Collection[str]) -> bool:
    """A Jetson's UUID has no prefix, so programs would read its first digits as an index."""
    return not all(uuid.startswith(("GPU-", "MIG-")) for uuid in uuids)


def gpu_variables(uuids: Collection[str], indexes: Mapping[str, int]) -> dict[str, str]:
    """Return CUDA's variables. They name the GPUs by index if each has one, else by UUID."""
    if uuids and all(uuid in indexes for uuid in uuids):
        visible = ",".join(str(indexes[uuid]) for uuid in uuids)
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}


def free_ports(count: int, taken: Collection[int]) -> list[int]:
    """Pick ports that nothing uses. `taken` lists other attempts' ports, which may not be bound
    yet."""
    ports: list[int] = []
    with contextlib.ExitStack() as held:
        while len(ports) < count:
            trial = held.enter_context(socket.socket())
            trial.bind(("", 0))
            if (port := trial.getsockname()[1]) not in taken:
                ports.append(port)
    return ports


def account_of(assignment: Assignment) -> pwd.struct_passwd | None:
    """Return the account to run as, or None if that is the agent's own user and it has no name."""
    if os.geteuid() == 0:
        with contextlib.suppress(KeyError, ValueError):
            account = pwd.getpwnam(assignment.owner)
            if account.pw_uid != 0:
                return account
        if not assignment.owner_is_admin:
            raise PermissionDenied(
                f"this node has no ordinary account named {assignment.owner!r}, and only an "
                "admin's work may run as root; ask an operator to create the account"
            )
    try:
        return pwd.getpwuid(os.geteuid())
    except KeyError:
        return None


def switch_to(account: pwd.struct_passwd | None) -> tuple[int, int, list[int]] | None:
    """The account's user, group and further groups, or None if it is the agent's own."""
    if account is None or account.pw_uid == os.geteuid():
        return None
    return account.pw_uid, account.pw_gid, os.getgrouplist(account.pw_name, account.pw_gid)


def _default_variables(account: pwd.struct_passwd | None, switched: bool) -> dict[str, str]:
    variables = {
        "PATH": _STANDARD_PATH if switched else os.environ.get("PATH", _STANDARD_PATH),
        "LANG": os.environ.get("LANG", "C.UTF-8"),
        # Output goes to a pipe, where Python would hold it back from whoever follows the log.
        "PYTHONUNBUFFERED": "1",
    }
    if account:
        name = account.pw_name
        variables |= {"HOME": account.pw_dir, "USER": name, "LOGNAME": name}
    return variables


def inherited_variables(environment: Environment) -> dict[str, str]:
    """Those of the submitter's shell that the user did not also set by name."""
    entries = (entry.decode(errors="surrogateescape") for entry in environment.inherited)
    shell = {name: value for name, _, value in (e.partition("=") for e in entries) if name}
    # A client of the first release, run inside a job, sends what gim set for that job too.
    return {k: v for k, v in users_variables(shell).items() if k not in environment.variables}


def _fallbacks(
    inherited: Mapping[str, str], account: pwd.struct_passwd | None
) -> list[tuple[str, str, str]]:
    """The node's own values for the paths of the submitter's machine, which this one may lack.

    The paths are tried only once the process has its account, as root may not see into a home.
    """
    nodes_own = {
        "HOME": account.pw_dir if account else "",
        "SHELL": account.pw_shell if account else "",
        "XDG_RUNTIME_DIR": "",
        **dict.fromkeys(("TMPDIR", "TMP", "TEMP"), tempfile.gettempdir()),
    }
    fallbacks = [
        (name, inherited[name], value)
        for name, value in nodes_own.items()
        if inherited.get(name, "").startswith("/")
    ]
    if home := inherited.get("HOME"):
        inside = (n for n in _FOLDERS_IN_HOME if inherited.get(n, "").startswith(f"{home}/"))
        fallbacks += [(name, home, "") for name in inside]
    return fallbacks


def _oom_score_adj(isolated: Collection[str], memory_bytes: int) -> int | None:
    """When the whole machine is out of memory, work that claimed none is killed first. No work
    inherits an agent's protection, which would exempt it from the kill of its group."""
    if "memory" not in isolated:
        return None
    return 0 if memory_bytes else 1000
