"""Checking a document against the annotations of a named tuple.

This does for a workload what models.py does for the server's config. It loads pydantic only to
convert or refuse a value of the wrong type, so that the usual submit never waits for it.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Literal, NamedTuple, get_args, get_origin

from instance_manager.common.errors import InvalidInput
from instance_manager.common.yaml_files.keys import check_keys

# The default of a field that must be given, which may then follow one that need not be.
REQUIRED: Final[Any] = object()


class ParsedBy(NamedTuple):
    """Marks a field whose value is first given to this function, which may raise ValueError."""

    parse: Callable[[Any], object]


class CheckedBy(NamedTuple):
    """Marks a field whose value, once of the right type, must not make this raise ValueError."""

    check: Callable[[Any], object]


def read_record(record: Any, content: Any, path: str = "") -> Any:
    """Raises InvalidInput for the first field that is wrong. `path` is that of a nested record."""
    fields, values = record.__annotations__, {}
    _naming(path, lambda keys: check_keys(keys, fields), content)
    for key, annotation in fields.items():
        where = f"{path}.{key}" if path else key
        if key in content:
            values[key] = _read_field(annotation, content[key], where)
        elif record._field_defaults[key] is REQUIRED:
            raise InvalidInput(f"{where}: is missing; add it")
    return record(**values)


def type_of(annotation: Any) -> Any:
    """A field's type without its marks, and without the None that stands for a missing key."""
    kind = annotation.__origin__ if get_origin(annotation) is Annotated else annotation
    return get_args(kind)[0] if type(None) in get_args(kind) else kind


def _read_field(annotation: Any, value: Any, where: str) -> Any:
    kind, marks = type_of(annotation), getattr(annotation, "__metadata__", ())
    for parser in (mark for mark in marks if isinstance(mark, ParsedBy)):
        value = _naming(where, parser.parse, value)
    if hasattr(kind, "_fields") and not marks:  # It is a nested record.
        return read_record(kind, value, where)
    if (typed := _without_conversion(kind, value)) is None:
        from instance_manager.common.yaml_files.models import converted

        typed = converted(kind, value, where)
    for checker in (mark for mark in marks if isinstance(mark, CheckedBy)):
        _naming(where, checker.check, typed)
    return typed


def _without_conversion(kind: Any, value: Any) -> Any:
    """The value if it is plainly of this type already, and otherwise None."""
    origin, items = get_origin(kind), get_args(kind)
    if origin is tuple and type(value) in (list, tuple):
        return tuple(value) if _all_are(items[0], value) else None
    if origin is Mapping and type(value) is dict:
        return value if _all_are(items[0], value) and _all_are(items[1], value.values()) else None
    if origin is Literal:
        return value if value in items else None
    if kind is Path and (type(value) is str or isinstance(value, Path)):
        return Path(value)
    return value if type(value) is kind else None


def _all_are(kind: type, values: Iterable[object]) -> bool:
    return all(type(value) is kind for value in values)


def _naming(where: str, function: Callable[[Any], object], value: object) -> object:
    try:
        return function(value)
    except ValueError as error:
        raise InvalidInput(f"{where}: {error}" if where else str(error)) from None
