"""What the installed commands run: `python -m instance_manager.slurm COMMAND ARGUMENTS`."""

import gc
import importlib
import io
import os
import signal
import sys

from instance_manager import GimError
from instance_manager.slurm import COMMANDS, VERSION, messages
from instance_manager.slurm.options import Asked, help_text


def run(command: str, arguments: list[str]) -> int:
    """Run one command, report its failure as Slurm does, and return its exit code."""
    messages.speak_as(command)
    module = importlib.import_module(f"instance_manager.slurm.{command}")
    try:
        try:
            code: int = module.main(arguments)
        except Asked as asked:
            is_help = asked.option != "version"
            print(help_text(module.USAGE, module.OPTIONS) if is_help else f"slurm {VERSION}")
            code = 0
        sys.stdout.flush()
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # A normal exit would flush again, and complain.
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (GimError, OSError) as error:
        messages.error(str(error))
        return 1
    return code


def main(command: str) -> None:
    if command not in COMMANDS:
        sys.exit(f"name one of these commands: {', '.join(COMMANDS)}")
    gc.set_threshold(100_000)  # Loading makes little garbage, so looking for it is wasted.
    # These are kept out of `os.environ`, which jobs inherit.
    for name, value in (("GRPC_VERBOSITY", "NONE"), ("GRPC_ENABLE_FORK_SUPPORT", "0")):
        if name not in os.environ:
            os.putenv(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    code = run(command, sys.argv[1:])
    gc.freeze()  # This spares the garbage collector a walk over all imported objects at exit.
    sys.exit(code)


if __name__ == "__main__":
    main(sys.argv.pop(1) if sys.argv[1:] else "")
