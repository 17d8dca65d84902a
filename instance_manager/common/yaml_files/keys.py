"""Refusing keys that are unknown or left empty, as either would silently mean the default."""

import difflib
from collections.abc import Callable, Collection, Set
from typing import Any


def check_keys(
    content: Any, keys: Collection[str], more_keys: Callable[[], Set[str]] = set
) -> None:
    """Raises ValueError. `more_keys` is asked only about a key that is not among `keys`."""
    if not isinstance(content, dict):
        raise ValueError("expected `key: value` lines")
    for key, value in content.items():
        if key not in keys and key not in (more := more_keys()):
            known = [*keys, *sorted(more)]
            close = difflib.get_close_matches(str(key).lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}"
            raise ValueError(f"unknown key {key!r}; {hint}")
        if value is None or value in ("", "~", "null"):
            raise ValueError(f"{key!r} is empty; give it a value or remove it")
