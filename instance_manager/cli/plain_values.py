"""A short cut past Typer's conversion of flags, for the values that need none.

Typer converts every flag with pydantic, even one that was left out, and loading pydantic takes
longer than all the rest of a command. Whatever could be refused still goes to Typer.
"""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, get_args

_NOT_PLAIN: Final = object()


def take_short_cuts(command: Any, context: Any) -> None:
    """Call this before the command parses its arguments."""
    annotations = command.callback.__annotations__ if command.callback else {}
    for parameter in command.get_params(context):
        in_full = functools.partial(type(parameter).process_value, parameter)
        annotation = annotations.get(parameter.name)
        parameter.process_value = functools.partial(_process, parameter, annotation, in_full)


def _process(
    parameter: Any, annotation: Any, in_full: Callable[[Any, Any], Any], context: Any, value: Any
) -> Any:
    if value is None or value == ():
        plain = _NOT_PLAIN if parameter.required or parameter.default is not None else None
    elif not isinstance(value, str | list | tuple):  # It is a switch, or a default.
        plain = value if type(value) in (bool, int) else _NOT_PLAIN
    else:
        plain = _from_text(annotation, value)
    if plain is _NOT_PLAIN:
        return in_full(context, value)
    return parameter.callback(context, parameter, plain) if parameter.callback else plain


def _from_text(annotation: Any, text: Any) -> object:
    if not hasattr(annotation, "__metadata__"):
        return _NOT_PLAIN
    kind, declared = get_args(annotation)
    if kind in (str, str | None):
        return text
    if kind in (list[str], list[str] | None):
        return list(text)
    if kind in (Path, Path | None) and os.access(text, os.R_OK):
        return Path(text)
    if kind in (int, int | None) and re.fullmatch(r"-?[0-9]{1,18}", text):
        is_low = declared.min is not None and int(text) < declared.min
        is_high = declared.max is not None and int(text) > declared.max
        return _NOT_PLAIN if is_low or is_high else int(text)
    return _NOT_PLAIN
