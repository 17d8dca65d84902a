"""The lines of POSIX sh that turn a workload's command into its batch script.

They set the variables that depend on where the job was placed, and then `exec` the script's
interpreter, so that the script is the job's own process. They and the script travel in variables,
which are stored apart from the workload. A node needs neither gim nor Python to run them.
"""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Final

from instance_manager import InvalidInput
from instance_manager.slurm import ids
from instance_manager.slurm.sbatch import paths
from instance_manager.slurm.sbatch.script import MAX_SCRIPT_BYTES, interpreter

COMMAND: Final = ("/bin/sh", "-c", 'eval "$GIM_SBATCH_START"')
# Linux passes on no variable of more than 128 KiB, and a character takes up to five bytes here.
_PIECE_CHARACTERS: Final = 24_000
# gim sets these for a job of several nodes, and Slurm does not.
_RENDEZVOUS: Final = [
    prefix + name
    for name in ("MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK")
    for prefix in ("", "PET_")
]

_IDS: Final = "export SLURM_JOB_ID=$GIM_WORKLOAD_ID"
_IDS_OF_MEMBER: Final = f"""\
export SLURM_ARRAY_JOB_ID=$GIM_ARRAY_ID SLURM_ARRAY_TASK_ID=$GIM_ARRAY_INDEX
export SLURM_JOB_ID={ids.shell_job_id("GIM_ARRAY_ID", "GIM_ARRAY_INDEX")}"""

_NODES: Final = 'export SLURM_JOB_NODELIST="$GIM_NODE"'
# This is `hostlist.compress`. Without awk, the plain list means the same.
_SEVERAL_NODES: Final = r"""export SLURM_JOB_NODELIST="$(command -p awk 'BEGIN {
  count = split(ENVIRON["GIM_NODES"], names, ",")
  for (i = 1; i <= count; i++) {
    stem[i] = names[i]; sub(/[0-9]+$/, "", stem[i]); n[i] = substr(names[i], length(stem[i]) + 1)
    if (length(n[i]) > 9) { stem[i] = names[i]; n[i] = "" }
    joins[i] = n[i] != "" && n[i - 1] != "" && stem[i] == stem[i - 1]
    runs[i] = joins[i] && n[i] == sprintf("%0" length(n[i - 1]) "d", n[i - 1] + 1)
  }
  for (i = 1; i <= count; i++) {
    if (!joins[i]) printf "%s%s%s%s", (i > 1 ? "," : ""), stem[i], (joins[i + 1] ? "[" : ""), n[i]
    else if (!runs[i] || !runs[i + 1]) printf "%s%s", (runs[i] ? "-" : ","), n[i]
    if (joins[i] && !joins[i + 1]) printf "]"
  }
}' 2>/dev/null || printf %s "$GIM_NODES")" """

# The last line keeps all of this from ordinary gim jobs that the script submits.
_PLACEMENT: Final = """\
export SLURM_JOBID=$SLURM_JOB_ID SLURM_NODELIST="$SLURM_JOB_NODELIST" SLURM_TASK_PID=$$
export SLURMD_NODENAME="$GIM_NODE" HOSTNAME="$GIM_NODE" SLURM_JOB_PARTITION="$GIM_POOL"
export SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_GTIDS=0
export ENVIRONMENT=BATCH TMPDIR="${TMPDIR:-/tmp}"
[ "$GIM_GPU_COUNT" = 0 ] ||
  export SLURM_GPUS_ON_NODE=$GIM_GPU_COUNT SLURM_JOB_GPUS="$CUDA_VISIBLE_DEVICES"
[ "$GIM_RESTART_COUNT" = 0 ] || export SLURM_RESTART_COUNT=$GIM_RESTART_COUNT
export GIM_OWN_VARIABLES="$GIM_OWN_VARIABLES SLURM_* SLURMD_* GIM_SBATCH_*" """

_ONLY_ONCE: Final = """\
[ "$GIM_RESTART_COUNT" = 0 ] ||
  { echo "sbatch: error: the job was interrupted, and it has --no-requeue" >&2; exit 1; }"""

# The copy loses its name before it is written, so that no kill can leave it behind. Python imports
# from a script's folder, so that folder must stay, and be the user's own.
_OPEN_COPY: Final = """\
_gim_copy=/tmp/gim-sbatch-${USER:-$SLURM_JOB_UID}
[ -d "$_gim_copy" ] || command -p mkdir -m 700 "$_gim_copy" 2>/dev/null
[ -O "$_gim_copy" ] && [ ! -L "$_gim_copy" ] || _gim_copy=$(command -p mktemp -d) || exit
_gim_copy=$_gim_copy/$GIM_ATTEMPT_ID
exec 7>"$_gim_copy"
command -p rm "$_gim_copy"
_gim_copy=/proc/$$/fd/7
command -p chmod 700 $_gim_copy"""


def redirections(streams: paths.StreamPaths) -> list[str]:
    """The lines that open these files, whose patterns are settled."""
    lines = []
    for descriptor, path in ((1, streams.stdout), (2, streams.stderr)):
        if path:
            # Even a file that starts afresh is appended to, as srun's tasks may share it.
            emptying = "" if streams.append else f": >{paths.shell_word(path)}; "
            lines.append(f"{emptying}exec {descriptor}>>{paths.shell_word(path)}")
    if streams.stdout and not streams.stderr:
        lines.append("exec 2>&1")
    if streams.stdin:
        lines.append(f"exec <{paths.shell_word(streams.stdin)}")
    return lines


def carrying(
    script: str,
    variables: Mapping[str, str],
    *,
    nodes: int = 1,
    is_array: bool = False,
    only_once: bool = False,
    last_lines: Iterable[str] = (),
) -> dict[str, str]:
    """The variables with which COMMAND runs this script. `variables` are the job's others."""
    if len(script.encode(errors="surrogateescape")) > MAX_SCRIPT_BYTES:
        raise InvalidInput(
            f"a batch script may have at most {MAX_SCRIPT_BYTES // 2**10} KiB; move its data to "
            "a file"
        )
    carried: dict[str, str] = {}

    def carry(text: str) -> str:
        carried[name := f"GIM_SBATCH_{len(carried)}"] = text
        return f'"${name}"'

    starts = range(0, len(script), _PIECE_CHARACTERS)
    pieces = [carry(_escaped(script[start : start + _PIECE_CHARACTERS])) for start in starts]
    of_outer_job = re.findall(r"(\S+):", variables.get("GIM_OWN_VARIABLES", ""))
    users_own = set(_RENDEZVOUS).difference(of_outer_job)
    # sh would drop names that are not its kind, such as those of bash's exported functions.
    restored = [
        carry(f"{name}={value}")
        for name, value in variables.items()
        if (not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name in users_own)
        and not re.search("[\ud800-\udfff]", name + value)
    ]
    program = ["/usr/bin/env", "--", *restored] if restored else []
    lines = [
        _IDS_OF_MEMBER if is_array else _IDS,
        _SEVERAL_NODES if nodes > 1 else _NODES,
        _PLACEMENT,
        # srun tells its tasks where it runs, and some take that as their MASTER_ADDR.
        f"export GIM_SBATCH_ADDRESS={'$MASTER_ADDR' if nodes > 1 else '127.0.0.1'}",
        *[_ONLY_ONCE] * only_once,
        *last_lines,
        _OPEN_COPY,
        f"printf %b {' '.join(pieces)} >&7 || exit",
        "exec 7<$_gim_copy",
        f'set -- {" ".join(program)} {shlex.join(interpreter(script))} $_gim_copy "$@"',
        f"unset GIM_SBATCH_START {' '.join([*carried, *_RENDEZVOUS])}",
        'exec "$@"',
    ]
    return carried | {"GIM_SBATCH_START": "\n".join(lines)}


def _escaped(text: str) -> str:
    """For printf's %b. A stored variable is UTF-8, so other bytes are written in octal."""
    plain = text.replace("\\", "\\\\")
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\0{ord(byte[0]) & 0xFF:o}", plain)
