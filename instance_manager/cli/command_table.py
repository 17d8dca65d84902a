"""The commands of `gim` by name. Each is loaded when it is asked for, as a run needs only one."""

import copy
import importlib
from collections.abc import Iterator, Mapping
from typing import Any, Final

import typer
from typer.main import get_command_name, get_group
from typer.models import CommandInfo

from instance_manager.cli.empty_values import RefusesEmptyValues

# The modules of commands/ that have an `app`. They are searched in this order, so the most used
# come first.
_MODULES: Final = (
    "submit",
    "listings",
    "workloads",
    "queue",
    "streams",
    "nodes",
    "audit",
    "daemons",
    "gateway",
    "backup",
    "simulate",
    "slurm",
    "tokens",
    "keys",
)


class CommandTable(Mapping[str, Any]):
    """Builds a command from its function's signature when it is first looked up."""

    def __init__(self) -> None:
        self._built: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._built:
            for declared, app, functions in _declared():
                if declared == name:
                    self._built[name] = _build(app, functions).commands[name]
                    break
        return self._built[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _, _ in _declared())

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _declared() -> Iterator[tuple[str, typer.Typer, list[CommandInfo]]]:
    """Each command's name, app and functions. An app with a name is one command, as `token` is."""
    for module in _MODULES:
        app = importlib.import_module(f"instance_manager.cli.commands.{module}").app
        if app.info.name:
            yield app.info.name, app, app.registered_commands
        else:
            for each in app.registered_commands:
                yield each.name or get_command_name(each.callback.__name__), app, [each]


def _build(app: typer.Typer, functions: list[CommandInfo]) -> Any:
    """A group that has only these of the app's functions."""
    for function in functions:
        function.cls = RefusesEmptyValues
    part, parent = copy.copy(app), typer.Typer(rich_markup_mode=None)
    part.registered_commands = functions
    parent.add_typer(part)
    return get_group(parent)
