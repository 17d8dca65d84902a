from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.core import TyperCommand

from instance_manager.cli.empty_values import RefusesEmptyValues
from instance_manager.cli.plain_values import take_short_cuts
from tools.public_api import commands

TEXTS = [
    "x",
    "0",
    "-1",
    "007",
    "1001",
    "9" * 18,
    " 1",
    "1.0",
    "\N{ARABIC-INDIC DIGIT ONE}",
    "\udcff",
]


def outcome(process, *arguments):
    try:
        result = process(*arguments)
    except typer.TyperException as error:
        return error.format_message()
    # Older releases of Typer make a path, and turn an empty list into None, a step later.
    if isinstance(result, Path):
        return str(result)
    return (list(result) or None) if isinstance(result, tuple | list) else result


def values_for(parameter, context, texts):
    yield parameter.get_default(context)
    if getattr(parameter, "is_flag", False):
        yield from (True, False)
    elif parameter.multiple or parameter.nargs == -1:
        yield from ((), texts)
    else:
        yield from texts


def test_the_short_cut_gives_what_typer_would_for_every_flag_of_every_command(tmp_path):
    (file := tmp_path / "file").touch()
    texts, compared = [*TEXTS, str(tmp_path), str(file), str(tmp_path / "missing")], 0

    for _, command in commands():
        context = typer.Context(command)
        take_short_cuts(command, context)
        for parameter in (each for each in command.params if not each.callback):
            for value in values_for(parameter, context, texts):
                in_full = outcome(type(parameter).process_value, parameter, context, value)
                assert outcome(parameter.process_value, context, value) == in_full, parameter.name
                compared += 1

    assert compared > 1000


@pytest.mark.parametrize("words", [[], ["a"], ["--tag", "x", "a", "b", "--tag", "y"]])
def test_a_command_gets_the_same_lists_with_the_short_cut_as_without(words):
    received = []

    def command(
        names: Annotated[list[str] | None, typer.Argument()] = None,
        tag: Annotated[list[str] | None, typer.Option()] = None,
    ):
        received.append((names, tag))

    for kind in (TyperCommand, RefusesEmptyValues):
        app = typer.Typer()
        app.command(cls=kind)(command)
        app(words, standalone_mode=False)

    in_full, short = received
    assert short == in_full
