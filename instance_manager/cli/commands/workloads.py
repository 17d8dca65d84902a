"""Commands that start, follow and stop work."""

import contextlib
import shlex
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal

import typer
from typer import Argument, Option

from instance_manager.cli.commands.slurm import script_with_directives
from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import printable, say
from instance_manager.common.errors import GimError, InvalidInput, NotFound, WrongState
from instance_manager.common.units import parse_duration, plural

if TYPE_CHECKING:
    from instance_manager.client.client import Client
    from instance_manager.v1.workload_pb2 import Workload

app = typer.Typer()

Workloads = Annotated[list[str], Argument(metavar="ID...", help="Ids or names.")]
OneWorkload = Annotated[str, Argument(metavar="ID", help="An id or a name.")]

Reason = Annotated[str, Option(metavar="TEXT", help="Why, for `gim events`.", show_default=False)]

Wait = Annotated[bool, Option("--wait", help="Wait until services have rolled out.")]

Stdin = Annotated[bool, Option("-i", "--interactive", help="Pass standard input to it.")]
Tty = Annotated[bool, Option("-t", "--tty", help="Give it a terminal.")]

_Goal = Literal["finished", "running", "rolled out"]

_TIMED_OUT: Final = 124  # This is the exit code that timeout(1) uses.
_QUIET_WAIT_SECONDS: Final = 1.5
_PULL_POLL_SECONDS: Final = 5.0
# Flags end at the command's first word, so `--` is needed only before one that starts with a dash.
_TAKES_COMMAND: Final = {"allow_interspersed_args": False}


def _option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def look_up(client: "Client", reference: str) -> "Workload":
    """The workload that an id or a name means. The user is told if others have that name too."""
    found = client.show(reference)
    for warning in found.warnings:
        say(warning)
    return found


def split_commas(entries: Iterable[str] | None) -> list[str]:
    return [word.strip() for entry in entries or () for word in entry.split(",")]


def parse_pairs(entries: Iterable[str] | None, flag: str) -> dict[str, str]:
    """Parse the NAME=VALUE entries of a repeatable flag."""
    split = [entry.partition("=") for entry in entries or ()]
    if wrong := [name for name, equals, _ in split if not (name and equals)]:
        raise InvalidInput(f"{flag} {wrong[0]!r} has no value; write NAME=VALUE")
    return {name: value for name, _, value in split}


@app.command("submit", help="Queue a command and print its id.", context_settings=_TAKES_COMMAND)
@app.command(
    "run",
    help="Run a command, stream its output, and exit with its code.",
    context_settings=_TAKES_COMMAND,
)
def _run_or_submit(
    context: typer.Context,
    command: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND...", show_default=False)
    ] = None,
    file: Annotated[
        Path | None, _option("FILE", "Workloads, which flags override.", "-f", "--file")
    ] = None,
    name: Annotated[
        str | None, _option("NAME", "A name to use in place of the id.", "--name")
    ] = None,
    gpus: Annotated[str | None, _option("N", "GPUs on each node: 2, 0.5 or H100:8.")] = None,
    gpu_memory: Annotated[str | None, _option("SIZE", "Share each GPU, taking this: 20G.")] = None,
    min_gpu_memory: Annotated[
        str | None, _option("SIZE", "Only cards sold with at least this: 24G.")
    ] = None,
    gpu_uuids: Annotated[str | None, _option("UUID,...", "Take these very GPUs.")] = None,
    mix_gpu_models: Annotated[
        bool, Option("--mix-gpu-models", help="Let a node's GPUs differ in model.")
    ] = False,
    layers: Annotated[int | None, _option("N", "The layers that take --gpu-memory.")] = None,
    min_gpu_layers: Annotated[int | None, _option("N", "Offload down to this many.")] = None,
    cpus: Annotated[str | None, _option("N", "CPUs on each node: 4 or 0.5.")] = None,
    memory: Annotated[str | None, _option("SIZE", "RAM on each node: 32G.")] = None,
    resources: Annotated[
        list[str] | None, _option("NAME=N", "A named resource on each node; repeatable.")
    ] = None,
    nodes: Annotated[int | None, _option("N", "Span this many nodes, all or nothing.")] = None,
    exclusive: Annotated[bool, Option("--exclusive", help="Take each node whole.")] = False,
    lead_only: Annotated[
        bool, Option("--lead-only", help="Run the command on the first node alone.")
    ] = False,
    replicas: Annotated[int | None, _option("N", "Run this many copies.")] = None,
    min_replicas: Annotated[int | None, _option("N", "Start once this many copies fit.")] = None,
    max_replicas_per_node: Annotated[int | None, _option("N", "Copies to a node, at most.")] = None,
    pool: Annotated[str | None, _option("NAME", "Only this pool's nodes.", "--pool")] = None,
    node_labels: Annotated[
        list[str] | None, _option("NAME=VALUE", "Only nodes with this label; repeatable.")
    ] = None,
    node: Annotated[list[str] | None, _option("NAME,...", "Only these nodes; repeatable.")] = None,
    exclude: Annotated[
        list[str] | None, _option("NAME,...", "Not these nodes; repeatable.")
    ] = None,
    artifact: Annotated[str | None, _option("NAME", "Prefer nodes that hold this model.")] = None,
    draft_artifact: Annotated[str | None, _option("NAME", "And this draft model.")] = None,
    time: Annotated[str | None, _option("DURATION", "Stop it after this long: 2h.")] = None,
    warn_signal: Annotated[
        str | None, _option("[TO:]SIGNAL@DURATION", "Signal it before the limit: USR1@90s.")
    ] = None,
    grace: Annotated[str | None, _option("DURATION", "From SIGTERM to SIGKILL: 10s.")] = None,
    retries: Annotated[int | None, _option("N", "Try again this often after a failure.")] = None,
    priority: Annotated[int | None, _option("N", "Higher goes first; the default is 0.")] = None,
    project: Annotated[str | None, _option("NAME", "The project that it belongs to.")] = None,
    labels: Annotated[
        list[str] | None, _option("NAME=VALUE", "A label to find it by; repeatable.")
    ] = None,
    gres: Annotated[str | None, _option("gpu[:MODEL]:N", "Slurm's way to write --gpus.")] = None,
    array: Annotated[str | None, _option("0-99%8", "One job for each index, 8 at a time.")] = None,
    after: Annotated[list[str] | None, _option("ID", "Start once it succeeds; repeatable.")] = None,
    after_any: Annotated[list[str] | None, _option("ID", "Start once it ends; repeatable.")] = None,
    after_failure: Annotated[
        list[str] | None, _option("ID", "Start once it fails or is cancelled; repeatable.")
    ] = None,
    singleton: Annotated[
        bool, Option("--singleton", help="Start after your earlier jobs of this name.")
    ] = False,
    start: Annotated[str | None, _option("TIME", "Not before +2h or 2030-01-31T09:00.")] = None,
    hold: Annotated[bool, Option("--hold", help="Wait for `gim release`.")] = False,
    preemptible: Annotated[bool, Option("--preemptible", help="Yield to higher priority.")] = False,
    wait_for_nodes: Annotated[
        bool, Option("--wait-for-nodes", help="Queue it even if no node is large enough.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would happen.")] = False,
    idempotency_key: Annotated[
        str | None, _option("KEY", "A repeat with it submits nothing.")
    ] = None,
    strategy: Annotated[str | None, _option("NAME", "pack, spread or binpack.")] = None,
    port: Annotated[bool, Option("--port", help="Put a free TCP port in PORT.")] = False,
    job_token: Annotated[
        bool, Option("--job-token", help="Give the job a credential for itself.")
    ] = False,
    gpu_indexes: Annotated[
        bool | None, Option(help="Name GPUs by index in CUDA_VISIBLE_DEVICES.", show_default=False)
    ] = None,
    rendezvous_port: Annotated[
        bool | None, Option(help="Put a free TCP port in MASTER_PORT.", show_default=False)
    ] = None,
    image: Annotated[str | None, _option("REF", "Run in this container image.")] = None,
    mount: Annotated[
        list[str] | None,
        _option("SOURCE[:TARGET][:ro]", "Show a node's path in the container; repeatable."),
    ] = None,
    upload: Annotated[
        str | None, _option("DIR", "Send this folder; start in a copy of it.")
    ] = None,
    keep: Annotated[
        list[str] | None, _option("PATH", "Store it for later attempts and download; repeatable.")
    ] = None,
    interactive: Stdin = False,
    tty: Tty = False,
    detach_timeout: Annotated[
        str | None, _option("DURATION", "With -i or -t: stop it once detached this long: 1h.")
    ] = None,
    working_dir: Annotated[str | None, _option("DIR", "Start here, not in this folder.")] = None,
    output: Annotated[
        str | None, _option("FILE", "Also append the output to this file on the node: %j.out.")
    ] = None,
    error: Annotated[
        str | None, _option("FILE", "Append standard error to this file, not to --output.")
    ] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Empty those files as each attempt starts.")
    ] = False,
    env: Annotated[
        list[str] | None,
        _option("NAME[=VALUE]", "Set a variable, or pass this shell's; repeatable."),
    ] = None,
    inherit_env: Annotated[bool, Option(help="Pass this shell's variables on.")] = True,
) -> int:
    options = _typed_options(context.params)
    if not (command or file or image):
        raise InvalidInput("there is no COMMAND; give one after `--`, or a file with -f")
    if not file:
        options.setdefault("command", ())  # The image's own runs.
    if interactive and tty and context.info_name == "run" and not dry_run:
        _check_terminal()
    if script := script_with_directives(command or []):
        say(
            f"warning: gim does not read the #SBATCH lines of {script}; "
            "submit it with the sbatch of `gim slurm install DIR`"
        )
    with connect() as client:
        if dry_run:
            return _dry_run(client, file, options)
        key = idempotency_key or ""
        if file:
            workloads = client.apply(file, idempotency_key=key, **options)
        else:
            workloads = [client.submit(idempotency_key=key, **options)]
        if context.info_name == "submit":
            print(*(workload.id for workload in workloads), sep="\n")
            return 0
        return _follow_all(client, workloads)


def _check_terminal() -> None:
    from instance_manager.cli.streams.terminal import check_terminal

    check_terminal("leave out -t, or use `gim submit -it` and attach later")


def _typed_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Return only the options that the user typed, so that they override nothing else in a file."""
    own = ("file", "gres", "dry_run", "idempotency_key", "inherit_env")
    options = {
        k: v
        for k, v in flags.items()
        if k not in own and v is not False and v not in (None, (), [])
    }
    for key in options.keys() & {"node_labels", "labels"}:
        options[key] = parse_pairs(options[key], f"--{key.replace('_', '-')}")
    for key in ("inherit_env", "gpu_indexes", "rendezvous_port"):
        if flags[key] is False:  # Only their --no- form makes these so.
            options[key] = False
    if flags["gres"] is not None:
        kind, colon, gpus = flags["gres"].partition(":")
        if kind.lower() != "gpu" or "gpus" in options or (colon and not gpus):
            raise InvalidInput("--gres takes gpu:N or gpu:MODEL:N, in place of --gpus")
        options["gpus"] = gpus or "1"
    return options


def _dry_run(client: "Client", file: Path | None, options: dict[str, Any]) -> int:
    from instance_manager.cli.output.queue import print_explanation
    from instance_manager.client.client import dry_run_file

    if file:
        for explanation in dry_run_file(client, file, options):
            print_explanation(explanation)
    else:
        print_explanation(client.dry_run(**options))
    return 0


def _follow_all(client: "Client", workloads: list["Workload"]) -> int:
    """Follow one after another. An interruption cancels all that are left."""
    # Closing the terminal or a plain `kill` ends the work as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    codes: list[int] = []
    try:
        for workload in workloads:
            codes.append(_follow(client, workload))
    except BaseException:
        _abandon(client, workloads[len(codes) :])
        raise
    return max(codes)


def _abandon(client: "Client", left: list["Workload"]) -> None:
    """Cancel the last first, or it could start in the place of an earlier one."""
    while left:
        try:
            cancelled = client.cancel(left[-1])
            if cancelled.state in (cancelled.STOPPING, cancelled.CANCELLED):
                say(f"{_label(cancelled)} cancelled")
        except NotFound as error:
            say(str(error))
        except GimError:
            ids = " ".join(workload.id for workload in left)
            say(f"the work could not be cancelled; run `gim cancel {ids}` later")
            return
        left.pop()


def _label(workload: "Workload") -> str:
    from instance_manager.cli.output.formatting import enum_field

    return f"{enum_field(workload.spec, 'kind')} {workload.id}"


def _follow(client: "Client", workload: "Workload") -> int:
    if workload.spec.HasField("interactive"):
        from instance_manager.cli.streams.attach import attach

        if workload.spec.interactive.stdin and workload.spec.interactive.tty:
            _check_terminal()
        return attach(client, workload, is_new=True)
    with saying_why_it_waits(client, workload):
        client._copy_output(workload, sys.stdout.buffer)
    return exit_code_of(client.wait(workload))


def exit_code_of(finished: "Workload") -> int:
    """Also says why, if it did not succeed."""
    from instance_manager.cli.output.attempts import first_failure
    from instance_manager.cli.output.formatting import outcome

    if finished.state != finished.SUCCEEDED:
        say(outcome(finished))
    if finished.state == finished.FAILED and (failure := first_failure(finished)):
        say(f"failed first: {failure}")
    if any(replica.exit.timed_out for replica in finished.ended):
        return _TIMED_OUT
    return finished.exit_code or int(finished.state != finished.SUCCEEDED)


@contextlib.contextmanager
def saying_why_it_waits(client: "Client", workload: "Workload") -> Iterator[None]:
    """Say once why it has not started and, if it has an image or an upload, how fetching goes."""
    done = threading.Event()

    def tell() -> None:
        said, pause = "", _QUIET_WAIT_SECONDS
        with contextlib.suppress(GimError):
            while not done.wait(pause):
                current = client.show(workload)
                is_news = not said or (current.state == current.STARTING and current.reason != said)
                if current.reason and is_news and not current.HasField("outcome"):
                    say(f"{_label(workload)} is waiting: {(said := current.reason)}")
                if (
                    not (current.spec.image or current.spec.upload)
                    or current.state == current.RUNNING
                ):
                    return
                pause = _PULL_POLL_SECONDS

    teller = threading.Thread(target=tell)
    teller.start()
    try:
        yield
    finally:
        done.set()
        teller.join()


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
    say(f"{_label(requeued)} is requeued{' and held' * hold}")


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
    timeout: Annotated[str | None, _option("DURATION", "Give up after this long: 10m.")] = None,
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
            return _TIMED_OUT
    failed = [one for one in ended if one.state not in (one.SUCCEEDED, one.RUNNING, one.IDLE)]
    for workload in failed:
        say(outcome(workload))
    return int(bool(failed))


@app.command()
def cancel(
    workloads: Annotated[
        list[str] | None, Argument(metavar="[ID...]", help="Ids or names.", show_default=False)
    ] = None,
    name: Annotated[str | None, _option("NAME", "All of yours with this name.", "--name")] = None,
    project: Annotated[str | None, _option("NAME", "All of yours in this project.")] = None,
    state: Annotated[
        list[str] | None, _option("STATE,...", "All of yours in these states.", "--state")
    ] = None,
    user: Annotated[str | None, _option("NAME", "This user's, in place of yours.")] = None,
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
