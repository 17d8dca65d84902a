"""Lines on standard error, which begin with the command's name as Slurm's do."""

import sys

_command = "slurm"


def speak_as(command: str) -> None:
    global _command
    _command = command


def printable(text: str) -> str:
    """Users' text, with whatever a terminal would act on written as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    print(f"{_command}: {printable(text)}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


def error(text: str) -> None:
    say(f"error: {text}")
