"""Parsing the values of a workload's keys, in each form that users may give them."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from instance_manager.common.amounts import MAX_RESOURCES_PER_PART, parse_resources
from instance_manager.common.errors import InvalidInput
from instance_manager.common.paths import full_path
from instance_manager.common.trees.kept_paths import kept_paths
from instance_manager.common.units import parse_milli
from instance_manager.v1.workload_pb2 import (
    Mount,
    Readiness,
)


class Gpus(NamedTuple):
    """A parsed `--gpus` value."""

    whole: int = 0
    share_milli: int = 0
    models: tuple[str, ...] = ()


def parse_gpus(value: object) -> Gpus:
    """From 2, 0.5, H100, H100:8 or A100|H100:2."""
    models, colon, amount = str(value).strip().rpartition(":")
    # A word alone is a model only with a digit in it, so that `all` or `auto` is not waited for.
    if not colon and re.search(r"[^\W\d]", amount) and re.search(r"\d", amount):
        models, amount = amount, "1"
    milli = parse_milli(amount)
    if milli > 1000 and milli % 1000:
        raise InvalidInput(f"{amount} is neither whole GPUs nor a share of one; round it")
    if ":" in models:
        raise InvalidInput(f"{value!r} has several counts; write one, as in 'A100|H100:2'")
    names = tuple(map(str.strip, re.split(r"[|,]", models))) if colon or models else ()
    if not all(names):
        raise InvalidInput(f"{value!r} has an empty model; name it, or give the count alone")
    return Gpus(-(-milli // 1000), milli % 1000, names)


def parse_command(command: object) -> object:
    """A command on one line is split as a shell would, and refused if it needs more of a shell."""
    if not isinstance(command, str):
        return [os.fspath(w) if isinstance(w, Path) else w for w in listed(command)]
    if re.search(r"[|&;<>$`\n]", re.sub(r"'[^']*'", "", command.strip())):
        raise InvalidInput("no shell reads the command; write it as [sh, -c, '...'] to use one")
    return shlex.split(command)


def parse_readiness(value: object) -> Readiness:
    check = str(value).strip()
    if check.lower() != "tcp" and not check.startswith("/"):
        raise InvalidInput("write `tcp`, or an HTTP path such as /health")
    return Readiness(http_path=check if check.startswith("/") else "")


def comma_separated(value: object) -> object:
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def has_empty_item(value: object) -> bool:
    entries = ("" if entry is None else entry for entry in listed(value))
    return any(isinstance(e, str) and not all(map(str.strip, e.split(","))) for e in entries)


def named_values(value: object) -> object:
    """A list of NAME=VALUE as a mapping. A name alone gets None."""
    if not isinstance(value, list | tuple) or not all(isinstance(entry, str) for entry in value):
        return value
    split = (entry.partition("=") for entry in value)
    return {name: text if equals else None for name, equals, text in split}


def parse_variables(value: object) -> object:
    """A variable without a value takes the one that it has here."""
    given = named_values(value)
    if not isinstance(given, Mapping):
        raise InvalidInput("write `NAME: VALUE` lines, or a list such as [NAME=VALUE, NAME]")
    if "" in given:
        raise InvalidInput("a variable has no name; write NAME=VALUE")
    for name, text in given.items():
        if text is None and name not in os.environ:
            raise InvalidInput(f"{name[:200]!r} is not set here; export it, or write NAME=VALUE")
    return {name: os.environ[name] if text is None else text for name, text in given.items()}


def parse_part_resources(value: object) -> dict[str, int]:
    return parse_resources(value, MAX_RESOURCES_PER_PART)


def parse_labels(value: object) -> object:
    given = named_values([value] if isinstance(value, str) else value)
    if not isinstance(given, Mapping) or None in given.values():
        raise InvalidInput("write `NAME: VALUE` lines, or a list such as [NAME=VALUE]")
    return given


class Array(NamedTuple):
    """A parsed `--array` value: the members' indexes, and how many may run at once."""

    indexes: tuple[int, ...] = ()
    limit: int = 0


_MAX_MEMBERS = 10_000
_POSITIVE = r"[1-9]\d{0,8}"
_SPAN = rf"(\d{{1,9}})(?:-(\d{{1,9}})(?::({_POSITIVE}))?)?"


def parse_array(value: object) -> Array:
    """From 0-99, 1,3,5, 0-99:2 or 0-99%8, as in Slurm."""
    text = re.sub(r"\s", "", ",".join(map(str, listed(value))))
    spans, _, limit = text.partition("%")
    ranges = [range(int(a), int(b or a) + 1, int(c or 1)) for a, b, c in re.findall(_SPAN, spans)]
    if not re.fullmatch(rf"{_SPAN}(,{_SPAN})*(%{_POSITIVE})?", text) or not all(ranges):
        raise InvalidInput(
            f"{value!r} is not an array of up to {_MAX_MEMBERS:,}; write 0-99, 1,3,5 or 0-99%8"
        )
    if sum(map(len, ranges)) > _MAX_MEMBERS:
        raise InvalidInput(f"an array may have at most {_MAX_MEMBERS:,} members; split it")
    return Array(tuple(sorted(set().union(*ranges))), int(limit or 0))


def parse_references(value: object) -> list[str]:
    ids = (getattr(entry, "id", entry) for entry in listed(value))
    return [word.strip() for entry in ids for word in str(entry).split(",") if word.strip()]


def parse_names(value: object) -> list[str]:
    return [name.strip() for entry in listed(value) for name in str(entry).split(",")]


def parse_kept_paths(value: object) -> list[str]:
    return kept_paths("" if entry is None else str(entry) for entry in listed(value))


def parse_mounts(value: object) -> tuple[Mount, ...]:
    return tuple(_mount(str(entry)) for entry in listed(value))


def _mount(text: str) -> Mount:
    """From SOURCE[:TARGET][:ro]. A relative source starts from the current folder."""
    if not (parts := re.fullmatch(r"([^:]+)(?::(/[^:]*))?(?::(ro|rw))?", text)):
        raise InvalidInput(
            f"{text[:200]!r} is not a mount; write SOURCE[:TARGET][:ro], with an absolute TARGET"
        )
    source = os.path.normpath(full_path(Path(parts[1])))
    target = os.path.normpath(parts[2] or source)
    return Mount(source=source, target=target, read_only=parts[3] == "ro")


def parse_folder(value: object) -> object:
    if "\0" in str(value):
        raise InvalidInput("a folder's name cannot hold a NUL character")
    return value
