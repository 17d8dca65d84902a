"""Reading the YAML and JSON files that users write."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from instance_manager.common.errors import InvalidInput

MAX_FILE_BYTES = 4 * 2**20


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice; keep one")
        mapping[key] = value
    return mapping


class _Loader(yaml.BaseLoader):
    """Keeps every value as it was typed. YAML's own guesses turn 1:30:00 into 5400, 010 into 8
    and `no` into False."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuse a value that YAML would take for a tag, an anchor or an alias.

        A password that starts with !, & or * would otherwise be lost, or be quoted in an error.
        """
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent):
            is_misread = event.anchor not in self.anchors
        elif is_misread := isinstance(event, yaml.ScalarEvent):
            is_misread = (event.tag or "").startswith("!") or bool(event.anchor and not event.value)
        if is_misread:
            problem = "a value starts with !, & or *; put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = _unique(self.construct_pairs(node, deep=True))
        return {**mapping.pop("<<", {}), **mapping}


def _invisible_cause(content: bytes) -> str:
    """Text pasted from a page or a chat may look right, and the parser blames a later line."""
    for number, line in enumerate(content.splitlines(), 1):
        if "\N{NO-BREAK SPACE}".encode() in line:
            return f"; line {number} has a no-break space, so type a plain one there"
        if line.lstrip(b" ").startswith(b"\t"):
            return f"; line {number} is indented with a tab, so use spaces"
    return ""


def read_documents(path: Path) -> list[Any]:
    """The file's documents, empty ones left out. `-` is standard input."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"the file is over {MAX_FILE_BYTES >> 20} MiB; split it")
        if path.suffix.lower() == ".json":
            found = [json.loads(content, object_pairs_hook=_unique, parse_int=str, parse_float=str)]
        else:
            found = list(yaml.load_all(content, _Loader))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}; check the path") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{error.problem}{_invisible_cause(content)}"
        raise InvalidInput(f"{path}{line} is not valid YAML: {problem}") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{path} line {error.lineno} is not valid JSON: {error.msg}") from None
    except yaml.reader.ReaderError as error:
        raise InvalidInput(f"{path} is not text ({error.reason}); save it as UTF-8") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"{path}: {error}") from None
    return [document for document in found if document]


def as_typed(value: object, where: str) -> Any:
    """A program's value as `read_documents` would give it, with text for every scalar.

    `where` names the value in an error.
    """
    match value:
        case bool():
            return str(value).lower()
        case str() | int() | float():
            return str(value)
        case os.PathLike():
            return os.fsdecode(value)
        case Mapping():
            return {str(key): as_typed(each, f"{where}.{key}") for key, each in value.items()}
        case list() | tuple():
            return [as_typed(each, f"{where}.{number}") for number, each in enumerate(value)]
    raise InvalidInput(
        f"{where}: a config file could not hold a {type(value).__name__}; "
        "give text, a number, a list or a dict"
    )
