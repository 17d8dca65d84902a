"""Telling what a name or a reference may be."""

import re


def is_token_name(name: str) -> bool:
    # Names are parts of keys, with slashes and spaces between them.
    return re.fullmatch(r"\w[\w.@:-]{0,127}", name, re.ASCII) is not None


def is_workload_id(reference: str) -> bool:
    return re.fullmatch(r"[0-9]+(_[0-9]+)?", reference) is not None
