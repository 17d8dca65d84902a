"""A private Slurm cluster on loopback, which is the reference for gim's Slurm commands.

As a command, it prints the variable that Slurm's commands need, and runs until it is interrupted.
"""

import argparse
import contextlib
import ipaddress
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NODES = ("n1", "n2")
PARTITION = "main"
CPUS, MEMORY_MIB = 16, 65536
# Large enough that an id in a job's output is not mistaken for a count or an exit code.
FIRST_JOB_ID = 301

# The settings that most shorten Slurm's waits between small jobs.
TUNED = (
    "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1,"
    "default_queue_depth=1000"
)

CONFIG = """\
ClusterName=reference
SlurmctldHost={host}({address})
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# A requeued job waits for its credential to expire, which takes two minutes by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=20
SlurmUser=root
FirstJobId={first_id}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/ended.txt
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1024
SlurmdParameters=config_overrides
SchedulerParameters={tuned}
ReturnToService=2
GresTypes=gpu
{nodes}
PartitionName={partition} Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def missing():
    """What this machine lacks to run Slurm, or None."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "sbatch"))):
        return "install slurmctld, slurmd, slurm-client and munge, and put /usr/sbin on PATH"
    if os.geteuid() != 0:
        return "slurmd must run as root"
    # Slurm listens either on every address or on that of the host's name.
    if not ipaddress.ip_address(_own_address()).is_loopback:
        return "give this host's name a loopback address in /etc/hosts"
    return None


def outside_slurm(env):
    """The environment without what a site or an enclosing job tells Slurm's commands."""
    prefixes = ("SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_")
    return {name: value for name, value in env.items() if not name.startswith(prefixes)}


@contextlib.contextmanager
def real_slurm(gpus=4):
    """Start two nodes with so many GPUs each, and yield the environment for Slurm's commands."""
    if reason := missing():
        raise RuntimeError(f"Cannot start Slurm: {reason}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)  # munged insists that everyone can reach its socket.
        _write_config(folder, gpus)
        env = {**outside_slurm(os.environ), "SLURM_CONF": str(folder / "slurm.conf")}
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(
                command, env=env, cwd=folder, stdout=log, stderr=log, start_new_session=True
            )
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def output(*command):
            return subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()

        def wait_for(what, condition):
            deadline = time.monotonic() + 60
            while not condition():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"No {what}:\n{Path(log.name).read_text()[-4000:]}")
                time.sleep(0.1)

        def cancel_jobs():
            # A job's slurmstepd would outlive the daemons.
            output("scancel", "--full", "--signal=KILL", f"--partition={PARTITION}")
            output("scancel", f"--partition={PARTITION}")
            wait_for("end to the jobs", lambda: not output("squeue", "--noheader"))

        files = ("key-file", "pid-file", "seed-file", "log-file")
        flags = [f"--{name}={folder}/munge.{name}" for name in files]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *flags)
        wait_for("socket from munged", (folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_for("idle nodes", lambda: output("sinfo", "-hNo%t") == ["idle"] * len(NODES))
        stack.callback(cancel_jobs)
        yield env


def _write_config(folder, gpus):
    host, address = socket.gethostname().partition(".")[0], _own_address()
    port, *node_ports = _free_ports(address, 1 + len(NODES))
    nodes = "\n".join(
        f"NodeName={node} NodeHostname={host} NodeAddr={address} Port={node_port} "
        f"CPUs={CPUS} RealMemory={MEMORY_MIB} Gres=gpu:{gpus}"
        for node, node_port in zip(NODES, node_ports, strict=True)
    )
    values = {"host": host, "address": address, "port": port, "nodes": nodes, "folder": folder}
    config = CONFIG.format(partition=PARTITION, tuned=TUNED, first_id=FIRST_JOB_ID, **values)
    (folder / "slurm.conf").write_text(config)
    # Slurm only checks that each GPU is a device file, so copies of /dev/null will do.
    for index in range(gpus):
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{gpus - 1}]\n")
    key = folder / "munge.key-file"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))


def _own_address():
    return socket.gethostbyname(socket.gethostname())


def _free_ports(address, count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((address, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=4, help="on each of the two nodes")
    flags = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.suppress(KeyboardInterrupt), real_slurm(flags.gpus) as env:
        print(f"export SLURM_CONF={env['SLURM_CONF']}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
