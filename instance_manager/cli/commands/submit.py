"""`gim run` and `gim submit`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer
from typer import Argument, Option

from instance_manager.cli.commands.arguments import Stdin, Tty, option, parse_pairs
from instance_manager.cli.commands.slurm import script_with_directives
from instance_manager.cli.connect import connect
from instance_manager.cli.output.following import exit_code_of, label, saying_why_it_waits
from instance_manager.cli.output.render import say
from instance_manager.common.errors import GimError, InvalidInput, NotFound

if TYPE_CHECKING:
    from instance_manager.client.client import Client
    from instance_manager.v1.workload_pb2 import Workload

app = typer.Typer()

# Flags end at the command's first word, so `--` is needed only before one that starts with a dash.
_TAKES_COMMAND: Final = {"allow_interspersed_args": False}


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
        Path | None, option("FILE", "Workloads, which flags override.", "-f", "--file")
    ] = None,
    name: Annotated[
        str | None, option("NAME", "A name to use in place of the id.", "--name")
    ] = None,
    gpus: Annotated[str | None, option("N", "GPUs on each node: 2, 0.5 or H100:8.")] = None,
    gpu_memory: Annotated[str | None, option("SIZE", "Share each GPU, taking this: 20G.")] = None,
    min_gpu_memory: Annotated[
        str | None, option("SIZE", "Only cards sold with at least this: 24G.")
    ] = None,
    gpu_uuids: Annotated[str | None, option("UUID,...", "Take these very GPUs.")] = None,
    mix_gpu_models: Annotated[
        bool, Option("--mix-gpu-models", help="Let a node's GPUs differ in model.")
    ] = False,
    layers: Annotated[int | None, option("N", "The layers that take --gpu-memory.")] = None,
    min_gpu_layers: Annotated[int | None, option("N", "Offload down to this many.")] = None,
    cpus: Annotated[str | None, option("N", "CPUs on each node: 4 or 0.5.")] = None,
    memory: Annotated[str | None, option("SIZE", "RAM on each node: 32G.")] = None,
    resources: Annotated[
        list[str] | None, option("NAME=N", "A named resource on each node; repeatable.")
    ] = None,
    nodes: Annotated[int | None, option("N", "Span this many nodes, all or nothing.")] = None,
    exclusive: Annotated[bool, Option("--exclusive", help="Take each node whole.")] = False,
    lead_only: Annotated[
        bool, Option("--lead-only", help="Run the command on the first node alone.")
    ] = False,
    replicas: Annotated[int | None, option("N", "Run this many copies.")] = None,
    min_replicas: Annotated[int | None, option("N", "Start once this many copies fit.")] = None,
    max_replicas_per_node: Annotated[int | None, option("N", "Copies to a node, at most.")] = None,
    pool: Annotated[str | None, option("NAME", "Only this pool's nodes.", "--pool")] = None,
    node_labels: Annotated[
        list[str] | None, option("NAME=VALUE", "Only nodes with this label; repeatable.")
    ] = None,
    node: Annotated[list[str] | None, option("NAME,...", "Only these nodes; repeatable.")] = None,
    exclude: Annotated[list[str] | None, option("NAME,...", "Not these nodes; repeatable.")] = None,
    artifact: Annotated[str | None, option("NAME", "Prefer nodes that hold this model.")] = None,
    draft_artifact: Annotated[str | None, option("NAME", "And this draft model.")] = None,
    time: Annotated[str | None, option("DURATION", "Stop it after this long: 2h.")] = None,
    warn_signal: Annotated[
        str | None, option("[TO:]SIGNAL@DURATION", "Signal it before the limit: USR1@90s.")
    ] = None,
    grace: Annotated[str | None, option("DURATION", "From SIGTERM to SIGKILL: 10s.")] = None,
    retries: Annotated[int | None, option("N", "Try again this often after a failure.")] = None,
    priority: Annotated[int | None, option("N", "Higher goes first; the default is 0.")] = None,
    project: Annotated[str | None, option("NAME", "The project that it belongs to.")] = None,
    labels: Annotated[
        list[str] | None, option("NAME=VALUE", "A label to find it by; repeatable.")
    ] = None,
    gres: Annotated[str | None, option("gpu[:MODEL]:N", "Slurm's way to write --gpus.")] = None,
    array: Annotated[str | None, option("0-99%8", "One job for each index, 8 at a time.")] = None,
    after: Annotated[list[str] | None, option("ID", "Start once it succeeds; repeatable.")] = None,
    after_any: Annotated[list[str] | None, option("ID", "Start once it ends; repeatable.")] = None,
    after_failure: Annotated[
        list[str] | None, option("ID", "Start once it fails or is cancelled; repeatable.")
    ] = None,
    singleton: Annotated[
        bool, Option("--singleton", help="Start after your earlier jobs of this name.")
    ] = False,
    start: Annotated[str | None, option("TIME", "Not before +2h or 2030-01-31T09:00.")] = None,
    hold: Annotated[bool, Option("--hold", help="Wait for `gim release`.")] = False,
    preemptible: Annotated[bool, Option("--preemptible", help="Yield to higher priority.")] = False,
    wait_for_nodes: Annotated[
        bool, Option("--wait-for-nodes", help="Queue it even if no node is large enough.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would happen.")] = False,
    idempotency_key: Annotated[
        str | None, option("KEY", "A repeat with it submits nothing.")
    ] = None,
    strategy: Annotated[str | None, option("NAME", "pack, spread or binpack.")] = None,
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
    image: Annotated[str | None, option("REF", "Run in this container image.")] = None,
    mount: Annotated[
        list[str] | None,
        option("SOURCE[:TARGET][:ro]", "Show a node's path in the container; repeatable."),
    ] = None,
    upload: Annotated[str | None, option("DIR", "Send this folder; start in a copy of it.")] = None,
    keep: Annotated[
        list[str] | None, option("PATH", "Store it for later attempts and download; repeatable.")
    ] = None,
    interactive: Stdin = False,
    tty: Tty = False,
    detach_timeout: Annotated[
        str | None, option("DURATION", "With -i or -t: stop it once detached this long: 1h.")
    ] = None,
    working_dir: Annotated[str | None, option("DIR", "Start here, not in this folder.")] = None,
    output: Annotated[
        str | None, option("FILE", "Also append the output to this file on the node: %j.out.")
    ] = None,
    error: Annotated[
        str | None, option("FILE", "Append standard error to this file, not to --output.")
    ] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Empty those files as each attempt starts.")
    ] = False,
    env: Annotated[
        list[str] | None,
        option("NAME[=VALUE]", "Set a variable, or pass this shell's; repeatable."),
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
                say(f"{label(cancelled)} cancelled")
        except NotFound as error:
            say(str(error))
        except GimError:
            ids = " ".join(workload.id for workload in left)
            say(f"the work could not be cancelled; run `gim cancel {ids}` later")
            return
        left.pop()


def _follow(client: "Client", workload: "Workload") -> int:
    if workload.spec.HasField("interactive"):
        from instance_manager.cli.streams.attach import attach

        if workload.spec.interactive.stdin and workload.spec.interactive.tty:
            _check_terminal()
        return attach(client, workload, is_new=True)
    with saying_why_it_waits(client, workload):
        client._copy_output(workload, sys.stdout.buffer)
    return exit_code_of(client.wait(workload))
