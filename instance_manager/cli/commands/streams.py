"""Commands that reach into running work."""

import os
import signal
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from instance_manager.cli.commands.arguments import OneWorkload, Stdin, Tty, look_up
from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import say
from instance_manager.common.errors import WrongState

app = typer.Typer()

_Replica = Annotated[
    int | None, Option("--replica", min=0, max=2**31, metavar="N", help="Which replica.")
]
_Part = Annotated[int, Option("--part", min=0, max=2**31, metavar="N", help="Which of its nodes.")]


@app.command("exec")
def exec_command(
    workload: OneWorkload,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...")],
    interactive: Stdin = False,
    tty: Tty = False,
    replica: _Replica = None,
    part: _Part = 0,
) -> int:
    """Run a command inside running work, and exit with its code."""
    from instance_manager.cli.streams import terminal
    from instance_manager.cli.streams.console import Console, Left
    from instance_manager.client.driver import finish
    from instance_manager.client.streams.opening import exec_request

    if interactive and tty:
        terminal.check_terminal("leave out -t")
    with connect() as client:
        request = exec_request(look_up(client, workload), command, replica, part)
        wiring = request.task.interactive
        wiring.stdin, wiring.tty = interactive, tty
        if tty:
            wiring.size.CopyFrom(terminal.size())
            request.task.variables["TERM"] = os.environ.get("TERM") or "xterm"
        console = Console(client._calls._connection, wiring)
        try:
            end = console.run(request)
        except Left as left:
            finish(console.stream.kill())
            return 128 + (left.number or signal.SIGHUP)
        except BrokenPipeError:  # Whatever read the output has gone.
            finish(console.stream.kill())
            return 128 + signal.SIGPIPE
        except OSError:
            finish(console.stream.kill())
            raise
    if end.reason:
        say(end.reason)
    return end.code


@app.command("signal")
def signal_command(
    workload: OneWorkload,
    name: Annotated[str, Argument(metavar="SIGNAL", help="A name such as USR1, or a number.")],
    to: Annotated[
        str,
        Option(
            "--to", metavar="WHAT", help="Its command, the tasks of `gim exec`, or all processes."
        ),
    ] = "command",
    replica: Annotated[
        int | None, Option("--replica", min=0, max=2**31, metavar="N", help="Only this replica.")
    ] = None,
    part: Annotated[
        int | None, Option("--part", min=0, max=2**31, metavar="N", help="Only this of its nodes.")
    ] = None,
) -> int:
    """Send a signal to running work."""
    from instance_manager.common.workloads.signals import parse_signal

    sent, target = parse_signal(name, to).name, cast(Any, to)
    with connect() as client:
        found = look_up(client, workload)
        count = client.signal(found, sent, to=target, replica=replica, part=part)
    say(f"sent SIG{sent} to {count:,} process{'es' * (count != 1)} of workload {found.id}")
    return int(not count)


@app.command()
def attach(workload: OneWorkload) -> int:
    """Take up the input and output of a job that was started with -i or -t."""
    from instance_manager.cli.streams import attach, terminal

    with connect() as client:
        job = look_up(client, workload)
        if job.finished_at:
            raise WrongState(f"workload {job.id} has ended; `gim logs {job.id}` has its output")
        if not job.spec.HasField("interactive"):
            raise WrongState(
                f"workload {job.id} was not started with -i or -t; use `gim logs -f {job.id}`, or "
                f"`gim exec -it {job.id} -- bash`"
            )
        if job.spec.interactive.stdin and job.spec.interactive.tty:
            terminal.check_terminal(f"`gim logs -f {job.id}` shows the output without one")
        return attach.attach(client, job, is_new=False)


@app.command()
def forward(
    workload: OneWorkload,
    ports: Annotated[
        list[str], Argument(metavar="[LOCAL:]REMOTE...", help="A LOCAL of 0 is any free port.")
    ],
    replica: _Replica = None,
    part: _Part = 0,
) -> None:
    """Reach a port of running work through a port of this machine."""
    from instance_manager.cli.streams.forward import Forwarder, parse_ports

    pairs = list(map(parse_ports, ports))
    with connect() as client:
        Forwarder(client, look_up(client, workload), replica, part).run(pairs)
