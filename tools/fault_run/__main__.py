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
from typing import NamedTuple

from instance_manager import Workload
from instance_manager.common.credentials import load_credentials
from instance_manager.common.errors import Unavailable
from instance_manager.v1.node_pb2 import Node
from tests.support.processes import health, processes_in
from tests.support.waiting import wait_until
from tools import check_bucket
from tools.fault_run import serving, users
from tools.fault_run.faults import Faults
from tools.fault_run.files import (
    KEEP_UNUSED_SECONDS,
    kept_files_problem,
    submit_with_files,
    unowned_problems,
)
from tools.fault_run.jobs import STALL_SECONDS, await_progress, read_ledger, stored, submit_all
from tools.fault_run.rig import AGENTS, CONTAINER_PROGRAMS, Rig
from tools.fault_run.usage import judge_usage
from tools.fault_run.verdict import Verdict

_KEPT = "jobs succeeded with an upload, and have their kept files"
_REQUIRED = (
    _KEPT,
    "execs gave back their input and exit code",
    "srun steps gave their output and exit code",
    "jobs were found by squeue, and ended by scancel",
    "jobs were found by sacct",
    "requests were answered",
    "projects' usage was checked",
)
_STARTED = time.monotonic()


def say(text):
    print(f"{time.monotonic() - _STARTED:6.1f} s  {text}\n", end="", flush=True)


def parse_options():
    parser = argparse.ArgumentParser("python -m tools.fault_run", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="decides the jobs and the faults")
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seconds", type=int, help="end the faults by then, with fewer jobs")
    parser.add_argument(
        "--wait-replica", action="store_true", help="set wait_replicas=1: no job may then be lost"
    )
    parser.add_argument(
        "--bucket", action="store_true", help="keep files in SeaweedFS, not a folder"
    )
    parser.add_argument("--limit", type=int, default=1800, help="seconds until it is given up")
    parser.add_argument("--keep", action="store_true", help="leave the logs and stores on disk")
    return parser.parse_args()


class Work(NamedTuple):
    """All that was asked of the fleet."""

    jobs: dict
    sessions: list
    service: Workload
    requests: list


def submit_under_faults(rig, witnessed, options):
    stop, client, seed = threading.Event(), rig.site.client(), options.seed
    faults = Faults(rig, seed, stop, say)
    users.install_scripts(witnessed)
    service = serving.start_service(client, witnessed)
    calling = stop, rig.gateway.address, load_credentials(rig.site.credentials).token
    kinds = [kind for kind in users.USERS if rig.images or kind != "container"]
    with ThreadPoolExecutor(32) as pool:
        lanes = [pool.submit(lane) for lane in faults.lanes()]
        lanes.append(pool.submit(serving.roll_over, client, service, stop))
        jobs = pool.submit(submit_all, client, witnessed, options.jobs, seed, stop)
        with_files = pool.submit(submit_with_files, rig, witnessed, seed, stop, faults)
        following = [pool.submit(users.follow_jobs, kind, rig, witnessed, stop) for kind in kinds]
        callers = [pool.submit(serving.call_until, *calling, n) for n in range(serving.CALLERS)]
        try:
            wait([jobs, with_files, *lanes, *following, *callers], options.seconds, FIRST_COMPLETED)
        finally:
            stop.set()
        # The last sessions need a server, and a failed start is otherwise noticed only in a fault.
        while wait([*following, *callers], timeout=1).not_done:
            rig.retry_starts()
    for lane in lanes:
        lane.result()
    sessions, requests = ([x for f in each for x in f.result()] for each in (following, callers))
    return Work(jobs.result() | with_files.result(), sessions, service, requests), faults


def has_recovered(rig, client):
    rig.retry_starts()
    with contextlib.suppress(Unavailable):
        states = [status.node.state for status in client.nodes()]
        is_all_up = all(health(server.address, "store") for server in rig.servers)
        for workload in (queue := client.queue()):
            if workload.spec.name == serving.SERVICE:
                client.cancel(workload)
        return is_all_up and states == [Node.READY] * AGENTS and not queue
    return False


def judge_fleet(rig, witnessed, verdict):
    client = rig.site.client()
    try:
        await_progress(lambda: has_recovered(rig, client), witnessed)
    except TimeoutError:
        verdict.violations.append(f"not recovered, and no job has moved for {STALL_SECONDS} s")
    verdict.violations += unowned_problems(rig.files, 4 * KEEP_UNUSED_SECONDS)
    # Nothing waits for the attempts that the store has lost, so those may still be stopping.
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not processes_in(witnessed), 60, 0.5)
    verdict.violations += [f"{process} outlived all work" for process in processes_in(witnessed)]
    check = rig.site.gim("check")
    say(f"gim check: {(check.stdout + check.stderr).strip()}")
    if check.returncode:
        verdict.violations.append(f"`gim check` exited with {check.returncode}")
    for process in (member.process for member in (*rig.servers, *rig.agents, rig.gateway)):
        if process.poll() is not None:
            verdict.violations.append(f"a process ended by itself; see {process.log.name}")
    for log in sorted(rig.site.folder.glob("*.log")):
        if "Traceback" in log.read_text():
            verdict.violations.append(f"{log.name} has a traceback")


def judge_work(rig, witnessed, work, verdict):
    client, ledger = rig.site.client(), read_ledger(witnessed)
    for name, job in work.jobs.items():
        verdict.add(name, job, record := stored(client, job), ledger[name])
        if record and record.spec.keep and record.state == record.SUCCEEDED:
            if problem := kept_files_problem(client, name, record, rig.site.folder / "downloaded"):
                verdict.violations.append(f"{name}: {problem}")
            else:
                verdict.tally[_KEPT] += 1
    for session in work.sessions:
        record = stored(client, session.job) if session.job else None
        users.judge_session(verdict, session, record, ledger)
    serving.judge_requests(verdict, work.requests, ledger, client.show(work.service), rig.outages)
    # A service's record may have dropped its oldest attempts.
    finished = [each for each in client.history(limit=None) if each.id != work.service.id]
    judge_usage(verdict, list(map(client.show, finished)), client.usage(), client.usage_report())
    verdict.require(*_REQUIRED, *["jobs ran in a container"] * bool(rig.images))


def summarise(work, faults, verdict):
    print(f"\n{faults.counts.total()} faults, {len(faults.failovers)} with a Redis failover")
    for name, count in sorted(faults.counts.items()):
        print(f"{count:6} {name}")
    acknowledged = len(work.jobs) + sum(bool(session.job) for session in work.sessions)
    print(f"{acknowledged} jobs acknowledged, and {len(work.requests)} requests sent")
    for fate, count in sorted(verdict.tally.items()):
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
        if not rig.images:
            say(f"containers are skipped, as they need {', '.join(CONTAINER_PROGRAMS)}")
        work, faults = submit_under_faults(rig, witnessed, options)
        say("the faults have stopped")
        verdict = Verdict(faults.failovers, may_lose=not options.wait_replica)
        judge_fleet(rig, witnessed, verdict)
        faults.look_for_failover()
        judge_work(rig, witnessed, work, verdict)
        summarise(work, faults, verdict)
    return int(bool(verdict.violations))


if __name__ == "__main__":
    sys.exit(main())
