"""Refusing empty flags and arguments, in every command."""

from typing import Any, Final

from typer.core import TyperCommand

from instance_manager.cli.plain_values import take_short_cuts
from instance_manager.common.errors import InvalidInput

# An empty word of a command is passed on, and an empty remark changes nothing that gim does.
# An empty list of fake GPUs is how a script asks for the real ones.
_MAY_BE_EMPTY: Final = ("command", "reason", "fake_gpus")


class RefusesEmptyValues(TyperCommand):
    """A command that takes no empty value.

    One mostly comes from a shell variable that was never set. Taking it for the default would
    start a job without its dependency, or apply a filter to everything.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # These are the words as typed: once converted, an empty path is the current folder.
        typed = self.make_parser(ctx).parse_args(list(args))[0]
        take_short_cuts(self, ctx)
        rest = super().parse_args(ctx, args)
        for parameter in () if ctx.resilient_parsing else self.params:
            value = typed.get(parameter.name or "")
            if parameter.name not in _MAY_BE_EMPTY and _has_empty_value(value):
                raise InvalidInput(_refusal(self.name, parameter))
        return rest


def _has_empty_value(typed: object) -> bool:
    """The entries of a repeatable flag may be lists with commas, unless they are NAME=VALUE."""
    if isinstance(typed, list | tuple):
        return any(
            "=" not in entry and not all(map(str.strip, entry.split(","))) for entry in typed
        )
    return isinstance(typed, str) and not typed.strip()


def _refusal(command: str | None, parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = (parameter.metavar or parameter.name.upper()).strip("[.]")
        return f"{name} is empty; check the variable or the command that it came from"
    flag = max(parameter.opts, key=len)
    if command == "cancel":  # To leave a filter out would cancel more.
        return f"{flag} has an empty value, so nothing was cancelled; check where it came from"
    variable = "prev" if flag.startswith("--after") else parameter.name
    return (
        f"{flag} has an empty value; give one, or leave the flag out, "
        f"as ${{{variable}:+{flag} ${variable}}} does in a script"
    )
