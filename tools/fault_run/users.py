"""Users who each follow one job after another: in a container, with `exec`, or through Slurm.

A lost commit can spoil anything that a user sees of a job. So what they find wrong counts only if
the store still has the job, and it ran once. Other checks hold losses and reruns to account.
"""

import contextlib
import random
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

from instance_manager import Workload
from instance_manager.common.errors import GimError, Unavailable
from tests.support.processes import processes_in
from tools.fault_run.jobs import Job, await_progress, read_ledger, stored

_SECONDS = 6
_UNTIL_RELEASED = 3600
_INPUT_BYTES = 2**20
# A node ends an exec whose client has been away for this long.
_EXEC_PATIENCE_SECONDS = 60
# The share of the fleet that these jobs take is small, so they go ahead of the others.
_OPTIONS = {"gpus": 1, "priority": 10, "inherit_env": False}


def install_scripts(witnessed):
    for script in Path(__file__).parent.glob("*.sh"):
        shutil.copy(script, witnessed)


def counted(seconds, label=""):
    """What task.sh prints."""
    return [f"{label}{second}" for second in range(1, seconds + 1)]


def leftovers(witnessed, attempts):
    return [p.pid for attempt in attempts for p in processes_in(witnessed, f"left-by-{attempt}")]


class Session:
    """One job, and what its user saw of it."""

    def __init__(self, rig, client, witnessed, kind, number):
        self.name, self.job, self.problems, self.tally = f"{kind}-{number}", None, [], Counter()
        self._rig, self._client, self._folder = rig, client, witnessed
        # Each user has two ways, and takes them in turn.
        self._turn = number % 2

    def in_a_container(self):
        script = f"test -e /in-the-image && exec sh task.sh {self.name} {_SECONDS} 0"
        self._submit(["sh", "-c", script], image=self._rig.images[self._turn])
        self._await_end()
        self.tally["jobs ran in a container"] += 1

    def with_exec(self):
        image = {"image": self._rig.images[0]} if self._turn and self._rig.images else {}
        self._submit(["sh", "task.sh", self.name, _UNTIL_RELEASED, 0], **image)
        try:
            self._await(lambda record: record.state == record.RUNNING)
            for number in range(2):
                self._exec(f"{self.name}.{number}")
        finally:
            (self._folder / f"release-{self.name}").touch()
        self._await_end()

    def through_slurm(self):
        is_cancelled = self._turn
        tasks = [f"{self.name}.{rank}" for rank in range(2)]
        try:
            if not self._sbatch(_UNTIL_RELEASED if is_cancelled else _SECONDS):
                return
            self._await(lambda _: all(map(read_ledger(self._folder).get, tasks)))
            if is_cancelled:
                self._scancel()
            else:
                self._await(lambda _: False)
                self.check_step()
        finally:
            for task in tasks:
                (self._folder / f"release-{task}").touch()
        self._await_end()
        self._sacct()

    def _sacct(self):
        """It asks again if a failover has undone the job's end meanwhile."""
        while record := self._await(lambda _: False):
            said = self._slurm("sacct", "-nXP", "--name", self.name, "-o", "JobID,State").split()
            if self._await(lambda _: True) == record:
                states = {record.SUCCEEDED: "COMPLETED", record.CANCELLED: "CANCELLED"}
                state = states.get(record.state, "FAILED")
                self._expect("sacct", said[:1], [f"{record.id}|{state}"])
                self.tally["jobs were found by sacct"] += 1
                return

    def _submit(self, command, **options):
        def submit():
            with contextlib.suppress(Unavailable):
                return self._client.submit(list(map(str, command)), **options)
            return None

        options |= _OPTIONS | {"working_dir": self._folder}
        options |= dict.fromkeys(("name", "idempotency_key", "project"), self.name)
        asked_at = time.time()
        self.job = Job(await_progress(submit, self._folder), asked_at, time.time())

    def _await(self, is_reached):
        """Returns the job's record once it has got there or has finished, or None if it is lost."""

        def look():
            with contextlib.suppress(Unavailable):
                record = stored(self._client, self.job)
                return [record] * bool(not record or record.finished_at or is_reached(record))
            return []

        return await_progress(look, self._folder)[0]

    def _await_end(self):
        record = self._await(lambda _: False)
        if record and (left := leftovers(self._folder, [a.attempt_id for a in record.ended])):
            self.problems.append(f"the processes {left} outlived its attempt")

    def _exec(self, task):
        dice, began = random.Random(task), time.time()
        data, code = dice.randbytes(_INPUT_BYTES), dice.randrange(9)
        command = ["sh", "-c", f"cat; exec sh task.sh {task} {_SECONDS} {code}"]
        try:
            done = self._client.exec(self.job.workload, command, input=data)
            got = done.returncode, done.stderr, done.stdout.removeprefix(data)[:100].split()
        except Unavailable:
            self.tally["execs could not begin"] += 1
            return
        except GimError as error:
            got = repr(error)
        wanted = code, b"", [line.encode() for line in counted(_SECONDS)]
        if got == wanted and done.stdout.startswith(data):
            self.tally["execs gave back their input and exit code"] += 1
        elif time.time() - began > _EXEC_PATIENCE_SECONDS:
            self.tally["execs failed after an outage of a minute"] += 1
        else:
            self.problems.append(f"the exec {task} gave {got}, and not its input and {wanted}")

    def _sbatch(self, seconds):
        """It has no key, so one that fails is not repeated, and may have been stored."""
        asked_at = time.time()
        done = self._run(
            "sbatch", "--parsable", "-J", self.name, "-A", self.name, "batch.sh", seconds
        )
        if done.returncode:
            self.tally["sbatch calls failed in an outage"] += 1
            return False
        workload = Workload(id=done.stdout.strip(), spec={"name": self.name})
        self.job = Job(workload, asked_at, time.time())
        self.tally["sbatch jobs were acknowledged"] += 1
        return True

    def check_step(self):
        file = self._folder / f"{self.name}.out"
        lines = file.read_text().splitlines() if file.exists() else []
        in_turn = sorted(lines, key=lambda line: line[0])
        wanted = [*counted(_SECONDS, "0: "), *counted(_SECONDS, "1: "), "srun exited with 4"]
        self._expect("srun", in_turn, wanted)
        self.tally["srun steps gave their output and exit code"] += 1

    def _scancel(self):
        """By name, as a failover may have given the id to another job."""
        listed = self._slurm("squeue", "-h", "-n", self.name, "-o", "%i")
        self._expect("squeue", listed.split(), [self.job.workload.id])
        began = time.time()
        self._slurm("scancel", "--name", self.name)
        self.job = self.job._replace(cancelled=(began, time.time()))
        self.tally["jobs were found by squeue, and ended by scancel"] += 1
        # A failover may undo the cancel before the job hears of it.
        self._await(lambda record: record.state != record.STOPPING)

    def _slurm(self, *command):
        """Its output, once it has succeeded."""

        def attempt():
            done = self._run(*command)
            return [done.stdout] * (not done.returncode)

        return await_progress(attempt, self._folder, pause=1)[0]

    def _run(self, program, *arguments):
        command = [self._rig.slurm_commands / program, *map(str, arguments)]
        options = {"cwd": self._folder, "env": self._rig.site.env, "text": True}
        done = subprocess.run(command, capture_output=True, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def _expect(self, command, got, wanted):
        if got != wanted:
            self.problems.append(f"{command} gave {got}, and not {wanted}")


USERS = {
    "container": Session.in_a_container,
    "exec": Session.with_exec,
    "sbatch": Session.through_slurm,
}


def follow_jobs(kind, rig, witnessed, stop):
    """Returns the sessions, of which the last ends after `stop`."""
    client, sessions = rig.site.client(), []
    while not stop.wait(1):
        sessions.append(session := Session(rig, client, witnessed, kind, len(sessions)))
        try:
            USERS[kind](session)
        except TimeoutError:
            session.problems.append("it got no further, though the faults had stopped")
    return sessions


def judge_session(verdict, session, record, ledger):
    name = session.name
    for task in (f"{name}.0", f"{name}.1"):
        starts = Counter(line.attempt for line in ledger[task] if line.what == "started")
        if max(starts.values(), default=0) > 1:
            verdict.violations.append(f"{task}: it started twice in one attempt")
    if session.job:
        verdict.add(name, session.job, record, ledger[name])
    attempts = {line.attempt for line in ledger[name]}
    if session.job and (not record or len(attempts) > 1):
        verdict.tally["followed jobs were spoilt by a lost commit"] += 1
        return
    verdict.violations += [f"{name}: {problem}" for problem in session.problems]
    verdict.tally += session.tally
