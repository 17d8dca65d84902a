"""Put jobs through real servers, Redis and agents while these are killed, frozen and cut off.

docs/failover.md says what is checked. The exit code is 1 on any violation.
"""

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

from instance_manager.common.errors import Unavailable
from instance_manager.v1.node_pb2 import Node
from tests.support.processes import health
from tests.support.waiting import wait_until
from tools import check_bucket
from tools.fault_run.faults import Faults
from tools.fault_run.files import (
    KEEP_UNUSED_SECONDS,
    kept_files_problem,
    submit_with_files,
    unowned_problems,
)
from tools.fault_run.jobs import read_ledger, stored, submit_all
from tools.fault_run.rig import AGENTS, Rig
from tools.fault_run.verdict import Verdict

_RECOVERY_SECONDS = 180
_STARTED = time.monotonic()


def say(text):
    print(f"{time.monotonic() - _STARTED:6.1f} s  {text}\n", end="", flush=True)


def parse_options():
    parser = argparse.ArgumentParser("python -m tools.fault_run", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="decides the jobs and the faults")
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument(
        "--wait-replica", action="store_true", help="set wait_replicas=1: no job may then be lost"
    )
    parser.add_argument(
        "--bucket", action="store_true", help="keep files in SeaweedFS, not a folder"
    )
    parser.add_argument("--limit", type=int, default=1800, help="seconds until it is given up")
    parser.add_argument("--keep", action="store_true", help="leave the logs and stores on disk")
    return parser.parse_args()


def submit_under_faults(rig, witnessed, options):
    stop, client = threading.Event(), rig.site.client()
    faults = Faults(rig, options.seed, stop, say)
    with ThreadPoolExecutor(5) as pool:
        lanes = [pool.submit(lane) for lane in faults.lanes()]
        jobs = pool.submit(submit_all, client, witnessed, options.jobs, options.seed, stop)
        with_files = pool.submit(submit_with_files, rig, witnessed, options.seed, stop, faults)
        try:
            wait([jobs, with_files, *lanes], return_when=FIRST_COMPLETED)
        finally:
            stop.set()
    for lane in lanes:
        lane.result()
    return jobs.result() | with_files.result(), faults


def has_recovered(rig, client):
    rig.retry_starts()
    with contextlib.suppress(Unavailable):
        states = [status.node.state for status in client.nodes()]
        is_all_up = all(health(server.address, "store") for server in rig.servers)
        return is_all_up and states == [Node.READY] * AGENTS and not client.queue()
    return False


def judge(rig, witnessed, jobs, verdict):
    client = rig.site.client()
    try:
        wait_until(lambda: has_recovered(rig, client), _RECOVERY_SECONDS, 0.5)
    except TimeoutError:
        verdict.violations.append(f"not recovered {_RECOVERY_SECONDS} s after the last fault")
    verdict.violations += unowned_problems(rig.files, 4 * KEEP_UNUSED_SECONDS)
    check = rig.site.gim("check")
    say(f"gim check: {(check.stdout + check.stderr).strip()}")
    if check.returncode:
        verdict.violations.append(f"`gim check` exited with {check.returncode}")
    for process in (member.process for member in (*rig.servers, *rig.agents)):
        if process.poll() is not None:
            verdict.violations.append(f"a process ended by itself; see {process.log.name}")
    for log in sorted(rig.site.folder.glob("*.log")):
        if "Traceback" in log.read_text():
            verdict.violations.append(f"{log.name} has a traceback")
    ledger = read_ledger(witnessed)
    for name, job in jobs.items():
        verdict.add(name, job, record := stored(client, job), ledger[name])
        if record and record.spec.keep and record.state == record.SUCCEEDED:
            if problem := kept_files_problem(client, name, record, rig.site.folder / "downloaded"):
                verdict.violations.append(f"{name}: {problem}")
            else:
                verdict.tally["succeeded with an upload, and have their kept files"] += 1


def summarise(jobs, faults, verdict):
    print(f"\n{faults.counts.total()} faults, {len(faults.failovers)} with a Redis failover")
    for name, count in sorted(faults.counts.items()):
        print(f"{count:6} {name}")
    print(f"{len(jobs)} jobs acknowledged")
    for fate, count in verdict.tally.most_common():
        print(f"{count:6} {fate}")
    print(f"{len(verdict.violations)} violations", *verdict.violations, sep="\n  ")


def main():
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"given up after {options.limit} s"))
    signal.alarm(options.limit)
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="gim-faults-"))
        if options.keep:
            stack.callback(print, f"kept {folder}")
        else:
            stack.callback(shutil.rmtree, folder)
        (witnessed := folder / "witnessed").mkdir()
        if options.bucket:
            (folder / "weed").mkdir()
            stack.enter_context(check_bucket.seaweedfs(folder / "weed"))
        file_store = check_bucket.URL if options.bucket else str(folder / "files")
        rig = Rig(folder, stack, int(options.wait_replica), file_store)
        stack.callback(signal.alarm, 0)  # Cleaning up is not to be interrupted.
        jobs, faults = submit_under_faults(rig, witnessed, options)
        say("all jobs are acknowledged, and the faults have stopped")
        verdict = Verdict(faults.failovers, may_lose=not options.wait_replica)
        judge(rig, witnessed, jobs, verdict)
        summarise(jobs, faults, verdict)
    return int(bool(verdict.violations))


if __name__ == "__main__":
    sys.exit(main())
