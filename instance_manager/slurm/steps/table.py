"""srun's options, and the variables that give their defaults."""

import re
from collections.abc import Mapping, Sequence
from typing import Final

from instance_manager import InvalidInput
from instance_manager.slurm import claims
from instance_manager.slurm.options import accept, harmless, honoured, refused, scan

_OF_THE_STEP: Final = [
    *honoured("h|help jobid= overlap exact r|relative= E|preserve-env"),
    *honoured("m|distribution=", "block or cyclic"),
    *honoured("export= D|chdir= l|label u|unbuffered pty Q|quiet"),
    *honoured("o|output= e|error= i|input= open-mode="),
    *honoured("K|kill-on-bad-exit[=] W|wait= t|time= X|disable-status quit-on-interrupt"),
    *honoured("mpi=", "only none"),
    *honoured("gpu-bind=", "none, per_task:N or single:N; closest is ignored"),
]
_OF_THE_JOB: Final = honoured("J|job-name= A|account= b|begin= comment=", "outside a job")
OPTIONS: Final = [
    *claims.OPTIONS,
    *_OF_THE_STEP,
    *_OF_THE_JOB,
    *harmless(
        "cpu-bind= cpu_bind= mem-bind= mem_bind= accel-bind= hint= gres-flags= threads-per-core= "
        "ntasks-per-core= ntasks-per-socket= sockets-per-node= cores-per-socket= "
        "B|extra-node-info= S|core-spec= thread-spec=",
        "gim does not bind tasks to cores",
    ),
    *harmless("mail-type= mail-user=", "gim sends no mail"),
    *harmless("q|qos= wckey= nice[=] priority= mcs-label=", "gim has projects and priorities"),
    *harmless("cpu-freq= gpu-freq= power= profile= acctg-freq=", "gim does not tune or profile"),
    *harmless(
        "contiguous switches= spread-job network= prefer= tmp= time-min= s|oversubscribe",
        "gim places work by its own rules",
    ),
    *harmless(
        "v|verbose slurmd-debug= msg-timeout= T|threads= k|no-kill[=] propagate[=] resv-ports[=]",
        "gim has no such setting",
    ),
    *refused("multi-prog het-group=", "choose the program by SLURM_PROCID in a script"),
    *refused("prolog= epilog= task-prolog= task-epilog=", "run it from the task's own script"),
    *refused("bcast[=] bcast-exclude= compress[=] send-libs[=]", "use a shared file system"),
    *refused(
        "container= container-image= container-mounts= container-name= container-workdir=",
        "run `apptainer exec` as the task, or use `gim run --image`",
    ),
    *refused("d|dependency= H|hold signal= test-only deadline=", "use sbatch"),
    *refused("I|immediate[=]", "put `timeout` in front of srun"),
    *refused("F|nodefile=", "give --nodelist the file's path"),
    *refused("gpus-per-socket=", "use --gpus-per-node"),
    *refused("L|licenses=", "use --gres with a resource that agents declare"),
    *refused("reservation=", "use --account with the project that holds the reservation"),
    *refused("M|clusters= cluster-constraint=", "point GIM_CREDENTIALS at the cluster"),
    *refused("uid= gid=", "run srun with that user's credentials"),
    *refused("x11[=]", "use `gim forward`"),
    *refused("bb= bbf= reboot delay-boot= Z|no-allocate", "leave it out"),
]
# Where two variables give one option, the later wins.
_DEFAULTS: Final = {
    "SLURM_JOBID": "jobid",
    "SLURM_JOB_ID": "jobid",
    "SLURM_NNODES": "nodes",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_NPROCS": "ntasks",
    "SLURM_NTASKS": "ntasks",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_NTASKS_PER_GPU": "ntasks-per-gpu",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_GRES": "gres",
    "SLURM_STEP_GRES": "gres",
    "SLURM_DISTRIBUTION": "distribution",
    "SLURM_EXPORT_ENV": "export",
    "SRUN_EXPORT_ENV": "export",
    "SLURM_OPEN_MODE": "open-mode",
    "SLURM_STDINMODE": "input",
    "SLURM_STDOUTMODE": "output",
    "SLURM_STDERRMODE": "error",
    "SLURM_WORKING_DIR": "chdir",
    "SLURM_REMOTE_CWD": "chdir",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_WAIT": "wait",
    "SLURM_TIMELIMIT": "time",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_PARTITION": "partition",
    "SLURM_ACCOUNT": "account",
    "SLURM_CONSTRAINT": "constraint",
}
_SWITCHES: Final = {
    "SLURM_LABELIO": "label",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_OVERLAP": "overlap",
    "SLURM_OVERCOMMIT": "overcommit",
    "SLURM_EXACT": "exact",
    "SLURM_EXCLUSIVE": "exclusive",
}
_GPU_COUNTS: Final = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "ntasks-per-gpu")
# These ask for no binding, or only for silence, which is what gim does.
_NO_BINDING: Final = re.compile(r"(q|quiet|no|none)(,(q|quiet|no|none))?")


def read(arguments: Sequence[str], env: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The options by their long names, over the defaults from the variables, and the command."""
    given, command = scan(OPTIONS, arguments)
    typed = accept(
        [
            (option, value)
            for option, value in given
            if not (option.name.startswith(("cpu", "mem")) and _NO_BINDING.fullmatch(value))
            or not option.name.endswith("bind")
        ]
    )
    if "tasks-per-node" in typed:
        typed["ntasks-per-node"] = typed.pop("tasks-per-node")
    options = {name: env[variable] for variable, name in _DEFAULTS.items() if env.get(variable)}
    options |= {name: "" for each, name in _SWITCHES.items() if env.get(each, "0") != "0"}
    if typed.get("jobid", options.get("jobid")) != options.get("jobid"):
        options = {}  # They describe another job.
    if typed.keys() & set(_GPU_COUNTS):
        options = {name: value for name, value in options.items() if name not in _GPU_COUNTS}
    options |= typed
    if not command:
        raise InvalidInput("No command given to execute.")
    if ":" in command[:1]:
        raise InvalidInput("heterogeneous steps are not supported; start one srun for each part")
    if (mpi := options.get("mpi", "none")) != "none":
        raise InvalidInput(
            f"--mpi={mpi} is not supported; use --mpi=none with a program that finds its peers "
            "itself, as PyTorch does"
        )
    if options.get("open-mode", "a")[:1].lower() not in ("a", "t"):
        raise InvalidInput("Invalid --open-mode specification; write append or truncate")
    return options, command
