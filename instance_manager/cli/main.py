"""The command line's entry point. It reports every failure in one line, with a non-zero exit."""

import gc
import io
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from instance_manager.cli.help import CommandsByTask
from instance_manager.cli.output.render import say
from instance_manager.common.errors import GimError

_USAGE_ERROR = 2
_INTERRUPTED = 128 + signal.SIGINT

app = typer.Typer(
    name="gim",
    cls=CommandsByTask,
    help="Run work on a fleet of GPUs.",
    rich_markup_mode=None,  # Rich's help takes longer to load than most commands take to run.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"gim {metadata.version('gpu-instance-manager')}")
        raise typer.Exit
    if not context.invoked_subcommand:
        print(context.get_help())
    # At the top of the file, `logging` would make `gim --help` a tenth slower.
    from instance_manager.cli.logging_setup import show_warnings

    show_warnings()


def set_grpc_defaults() -> None:
    """gRPC's own log lines would break our one-line errors, and its fork handlers make process
    launches fail now and then. It reads these as it starts. They are kept out of `os.environ`,
    which jobs inherit."""
    for name, value in (("GRPC_VERBOSITY", "NONE"), ("GRPC_ENABLE_FORK_SUPPORT", "0")):
        if name not in os.environ:
            os.putenv(name, value)


def main() -> None:
    set_grpc_defaults()
    _prepare_streams()
    try:
        try:
            code = app(prog_name="gim", standalone_mode=False)
            sys.stdout.flush()
        except Exception as error:
            code = _report(error)
        finally:
            # From here on nothing would catch a KeyboardInterrupt.
            signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    except KeyboardInterrupt:
        code = _INTERRUPTED
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        os._exit(code or 0)  # A normal exit would flush again, complain, and change the code.
    gc.freeze()  # This spares the garbage collector a walk over all imported objects at exit.
    sys.exit(code)


def _prepare_streams() -> None:
    """Stand in for closed streams, and escape whatever the terminal's encoding lacks."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _report(error: Exception) -> int:
    """Say what went wrong, and return the exit code. An error that is a bug is raised again."""
    if isinstance(error, typer.Abort) or _follows_interrupt(error):
        return _INTERRUPTED
    if isinstance(error, BrokenPipeError):
        return 128 + signal.SIGPIPE
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "gim"
        say(f"{error.format_message().rstrip('.')} (see `{command} --help`)")
        return _USAGE_ERROR
    from gim_storage import StorageError

    if isinstance(error, UnicodeEncodeError):
        say("an argument or a path is not UTF-8; rename it, or check your locale")
    elif isinstance(error, GimError | StorageError | OSError):
        say(str(error))
    else:
        raise error
    return 1


def _follows_interrupt(error: BaseException | None) -> bool:
    """Ctrl-C in the middle of an import can come out as another error."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None
