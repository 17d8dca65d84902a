"""The commands that apply, change, wait for and read workloads."""

import contextlib
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from instance_manager.cli.commands.arguments import (
    OneWorkload,
    Reason,
    Workloads,
    look_up,
    option,
    split_commas,
)
from instance_manager.cli.connect import connect
from instance_manager.cli.output.following import TIMED_OUT, label, saying_why_it_waits
from instance_manager.cli.output.render import printable, say
from instance_manager.common.errors import InvalidInput, WrongState
from instance_manager.common.units import parse_duration, plural

if TYPE_CHECKING:
    from instance_manager.client.client import Client
    from instance_manager.v1.workload_pb2 import Workload

app = typer.Typer()


Wait = Annotated[bool, Option("--wait", help="Wait until services have rolled out.")]

_Goal = Literal["finished", "running", "rolled out"]


@app.command()
def apply(
    file: Annotated[Path, Option("-f", "--file", help="YAML or JSON; - is standard input.")],
    wait: Wait = False,
) -> int:
    """Submit a file's workloads, updating services that exist."""
    from instance_manager.cli.output.formatting import enum_field, title

    with connect() as client:
        for workload in (applied := client.apply(file)):
            revision = f"\trevision {workload.revision}" * bool(workload.revision)
            kind = enum_field(workload.spec, "kind")
            print(f"{workload.id}\t{kind}\t{printable(title(workload))}{revision}", flush=True)
        services = [one for one in applied if one.spec.kind == one.spec.SERVICE]
        try:
            return _wait_for(client, services, "rolled out") if wait else 0
        except WrongState as error:
            raise WrongState(f"the file is applied, but {error}") from None


@app.command()
def download(
    workload: OneWorkload,
    folder: Annotated[str, Argument(metavar="DIR", help="Each kept PATH goes to DIR/PATH.")],
) -> None:
    """Fetch the files that a job has kept."""
    with connect() as client:
        written = client.download(look_up(client, workload), folder)
    place = written[0] if len(written) == 1 else f"{len(written):,} folders in {folder}"
    say(f"downloaded to {place}")


@app.command()
def requeue(
    job: OneWorkload,
    hold: Annotated[bool, Option("--hold", help="Then wait for `gim release`.")] = False,
) -> None:
    """Stop a running job, and queue it again under the same id."""
    with connect() as client:
        requeued = client.requeue(look_up(client, job), hold=hold)
    say(f"{label(requeued)} is requeued{' and held' * hold}")


@app.command()
def restart(service: Annotated[str, Argument(metavar="NAME")], wait: Wait = False) -> int:
    """Replace a service's replicas one by one."""
    with connect() as client:
        restarted = client.restart(service)
        say(f"service {restarted.spec.name} is rolling out revision {restarted.revision}")
        return _wait_for(client, [restarted], "rolled out") if wait else 0


@app.command()
def rollback(service: Annotated[str, Argument(metavar="NAME")], wait: Wait = False) -> int:
    """Take a service back to its last version that worked."""
    with connect() as client:
        back = client.rollback(service)
        say(f"service {back.spec.name} is rolling back, as revision {back.revision}")
        return _wait_for(client, [back], "rolled out") if wait else 0


@app.command()
def scale(
    service: Annotated[str, Argument(metavar="NAME")],
    replicas: Annotated[int, Argument(metavar="N", min=0, max=2**31)],
) -> None:
    """Set a service's number of replicas."""
    with connect() as client:
        scaled = client.scale(service, replicas)
    say(f"service {scaled.spec.name} is set to {scaled.spec.replicas}")


@app.command()
def wait(
    workloads: Workloads,
    running: Annotated[bool, Option("--running", help="Wait only until they run.")] = False,
    rolled_out: Annotated[
        bool, Option("--rolled-out", help="Wait until services run only their latest revision.")
    ] = False,
    timeout: Annotated[str | None, option("DURATION", "Give up after this long: 10m.")] = None,
) -> int:
    """Wait for workloads to finish; exit 0 only if all succeeded."""
    if running and rolled_out:
        raise InvalidInput("give --running or --rolled-out, but not both")
    seconds = None if timeout is None else parse_duration(timeout)
    with connect() as client:
        found = [look_up(client, reference) for reference in workloads]
        until: _Goal = "rolled out" if rolled_out else "running" if running else "finished"
        return _wait_for(client, found, until, seconds)


def _wait_for(
    client: "Client", workloads: Iterable["Workload"], until: _Goal, seconds: float | None = None
) -> int:
    from instance_manager.cli.output.formatting import outcome

    began, ended = monotonic(), []
    for workload in workloads:
        left = None if seconds is None else began + seconds - monotonic()
        try:
            is_rollout = until == "rolled out"
            with saying_why_it_waits(client, workload) if is_rollout else contextlib.nullcontext():
                ended.append(client.wait(workload, until=until, timeout=left))
        except TimeoutError as error:
            say(str(error))
            return TIMED_OUT
        if is_rollout and ended[-1].state == workload.IDLE:
            say(f"service {workload.spec.name} has no replicas, so this version is unchecked")
    failed = [one for one in ended if one.state not in (one.SUCCEEDED, one.RUNNING, one.IDLE)]
    for workload in failed:
        say(outcome(workload))
    return int(bool(failed))


@app.command()
def cancel(
    workloads: Annotated[
        list[str] | None, Argument(metavar="[ID...]", help="Ids or names.", show_default=False)
    ] = None,
    name: Annotated[str | None, option("NAME", "All of yours with this name.", "--name")] = None,
    project: Annotated[str | None, option("NAME", "All of yours in this project.")] = None,
    state: Annotated[
        list[str] | None, option("STATE,...", "All of yours in these states.", "--state")
    ] = None,
    user: Annotated[str | None, option("NAME", "This user's, in place of yours.")] = None,
    all_users: Annotated[bool, Option("--all-users", help="Everyone's that match.")] = False,
    reason: Reason = "",
    force: Annotated[bool, Option("--force", help="Kill at once, with no grace period.")] = False,
) -> int:
    """Stop workloads, or take them out of the queue."""
    has_filter = bool(state) or any(value is not None for value in (name, project, user))
    if bool(workloads) == has_filter or (workloads and all_users):
        raise InvalidInput("give either ids, or some of --name, --project, --state and --user")
    with connect() as client:
        if workloads:
            return _cancel_each(client, workloads, reason, force)
        ids = client.cancel_all(
            user=user,
            all_users=all_users,
            name=name,
            project=project,
            states=split_commas(state),
            reason=reason,
            force=force,
        )
    shown = f": {' '.join(ids[:20])}{' ...' * (len(ids) > 20)}" * bool(ids)
    say(f"cancelled {plural(len(ids), 'workload')}{shown}")
    return 0


def _cancel_each(client: "Client", references: list[str], reason: str, force: bool) -> int:
    from instance_manager.cli.output.formatting import outcome

    # A mistyped id is found before anything is cancelled.
    found, refusal = [client.show(reference) for reference in references], None
    for workload in found:
        try:
            say(outcome(client.cancel(workload, reason=reason, force=force)))
        except WrongState as error:  # One old agent must not spare the other workloads.
            refusal = refusal or error
    if refusal:
        raise refusal
    # Asked again, as this command may have cancelled the others by their ids.
    ambiguous = [one for one in found if one.warnings and look_up(client, one.spec.name).warnings]
    for workload in ambiguous:
        say(f"`gim cancel --name {shlex.quote(workload.spec.name)}` cancels all of that name")
    # A name that stopped nothing, while others of that name run on, did not do what was meant.
    return int(any(one.finished_at if force else one.HasField("outcome") for one in ambiguous))


@app.command()
def logs(
    workload: OneWorkload,
    follow: Annotated[bool, Option("-f", "--follow", help="Go on until it finishes.")] = False,
    replica: Annotated[
        int | None, Option(min=0, max=2**31, metavar="N", help="Which replica.")
    ] = None,
    part: Annotated[int, Option(min=0, max=2**31, metavar="N", help="Which of its nodes.")] = 0,
    attempt: Annotated[
        int | None, Option(min=1, max=2**31, metavar="N", help="Which attempt, counted from 1.")
    ] = None,
    tail: Annotated[
        int | None, Option(min=0, max=2**31, metavar="N", help="Only the last N lines.")
    ] = None,
) -> None:
    """Print the output of a workload, or of all of an array's members."""
    import logging

    from instance_manager.client import logs as reading
    from instance_manager.common.workloads.attempts import all_attempts, attempt_number

    reading.log.setLevel(logging.INFO)  # It then says when it goes on to another attempt.
    with connect() as client:
        found = look_up(client, workload)
        if not (follow or found.replicas or found.ended or found.members):
            say(f"workload {found.id} has not started: {found.reason}")
        index = reading.default_replica(found) if replica is None else replica
        count = max((attempt_number(r) for r in all_attempts(found) if r.index == index), default=0)
        if count > 1 and (attempt or count) <= count:
            hint = "" if attempt else "; --attempt N shows another"
            say(f"showing attempt {attempt or count} of {count}{hint}")
        for data in client.logs(
            found, follow=follow, replica=replica, part=part, attempt=attempt, tail=tail
        ):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
