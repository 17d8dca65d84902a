"""Every option of Slurm's sbatch, what becomes of it here, and the variables for some."""

from collections.abc import Mapping
from typing import Final

from instance_manager.slurm import claims
from instance_manager.slurm.options import Given, harmless, honoured, refused

OPTIONS: Final = [
    *claims.OPTIONS,
    *honoured("F|nodefile= t|time= J|job-name= D|chdir= H|hold b|begin= a|array= wrap="),
    *honoured("A|account=", "a project"),
    *honoured("o|output= e|error= i|input= open-mode= export= signal="),
    *honoured("d|dependency=", "afterok, afterany, afternotok and singleton, joined by commas"),
    *honoured("kill-on-invalid-dep=", "a job whose dependency cannot be met is always cancelled"),
    *honoured("priority= nice[=]", "the priority is --priority less --nice"),
    *honoured("requeue"),
    *honoured("no-requeue", "a job that is placed again fails before its script starts"),
    *honoured("m|distribution= gpu-bind=", "it is passed on to srun"),
    *honoured("wait-all-nodes=", "the script always starts once all of its nodes are ready"),
    *honoured("ignore-pbs", "#PBS and #BSUB lines are never read"),
    *honoured("W|wait parsable test-only Q|quiet h|help"),
    *harmless("mail-type= mail-user=", "gim sends no mail"),
    *harmless("q|qos=", "gim has no QOS, and takes limits from the pool and the project"),
    *harmless("comment=", "it is only shown in listings"),
    *harmless("wckey= mcs-label= acctg-freq= profile=", "gim accounts by user and project"),
    *harmless("M|clusters= cluster-constraint=", "the credentials choose the cluster"),
    *harmless("reservation=", "a job uses its owner's or project's reservations by itself"),
    *harmless("time-min=", "the job always gets the whole of --time"),
    *harmless(
        "B|extra-node-info= sockets-per-node= cores-per-socket= threads-per-core=",
        "gim knows no sockets or cores, and only counts tasks by them if --nodes stands alone",
    ),
    *harmless(
        "hint= ntasks-per-core= ntasks-per-socket= mem-bind= gres-flags= S|core-spec= thread-spec=",
        "gim counts CPUs, and does not bind tasks to cores or sockets",
    ),
    *harmless("cpu-freq= gpu-freq= power=", "gim leaves clock speeds and power as they are"),
    *harmless("contiguous switches= network= spread-job prefer=", "gim chooses the nodes"),
    *harmless("tmp=", "gim does not count disk space"),
    *harmless("s|oversubscribe", "what a job claims is its own"),
    *harmless("k|no-kill[=]", "a job that loses a node starts again"),
    *harmless("get-user-env[=]", "no login shell runs, unless the script's #! line has -l"),
    *harmless("propagate[=]", "a job has the resource limits of its node's agent"),
    *harmless("delay-boot=", "gim reboots no node"),
    *harmless("v|verbose", "there is no more to say"),
    *refused("batch=", "use --constraint, which applies to all of the job's nodes"),
    *refused("bb= bbf=", "copy the data in the script"),
    *refused("container=", "use `gim submit --image`, or start the container in the script"),
    *refused("deadline=", "use --time, and scancel the job if it starts too late"),
    *refused("export-file=", "set the variables in the shell, or list them in --export"),
    *refused("uid= gid=", "submit with that user's own credentials"),
    *refused("gpus-per-socket=", "use --gpus-per-node"),
    *refused("L|licenses=", "declare them with `gim agent --resource`, and use --gres"),
    *refused("reboot", "drain the node and reboot it yourself"),
]

# These have the variable SBATCH_ and their own name.
_PLAINLY_NAMED: Final = """
    account acctg-freq batch clusters constraint container core-spec cpus-per-gpu delay-boot
    distribution error exclusive export get-user-env gpu-bind gpu-freq gpus gpus-per-node
    gpus-per-task gres gres-flags hint ignore-pbs input job-name mem-bind mem-per-cpu mem-per-gpu
    network no-kill no-requeue open-mode output overcommit partition power profile qos requeue
    reservation signal spread-job thread-spec threads-per-core use-min-nodes wait wait-all-nodes
    wckey
"""
_VARIABLES: Final = {
    "SLURM_CLUSTERS": "clusters",
    "SLURM_HINT": "hint",
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_DEBUG": "verbose",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_TIMELIMIT": "time",
    **{f"SBATCH_{name.upper().replace('-', '_')}": name for name in _PLAINLY_NAMED.split()},
}


def given_in(environ: Mapping[str, str]) -> Given:
    """The options that these variables set. A flag is set by "", "yes" or a number other than 0."""
    by_name = {option.name: option for option in OPTIONS}
    given = []
    for variable in filter(environ.__contains__, _VARIABLES):
        option, value = by_name[_VARIABLES[variable]], environ[variable]
        is_on = value.lower() in ("", "yes") or (value.isdecimal() and bool(value.strip("0")))
        if option.takes == "=" or (option.takes and not is_on and value != "0"):
            given.append((option, value))
        elif is_on:
            given.append((option, ""))
    return given
