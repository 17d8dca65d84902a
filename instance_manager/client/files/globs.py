"""Git's wildcards as regular expressions.

Whatever follows a star is matched at its first place and never tried again, as in `fnmatch`.
Otherwise a few stars, or a few `**`, would take minutes on one long path.
"""

import re
from typing import Final

_MEMBER: Final = r"\[:([^\]]*):\]|(\\.|[^\\])(?:-(\\.|[^\]\\]))?"
_TOKEN: Final = re.compile(
    rf"\[(?P<not>[!^]?+)(?P<members>(?>{_MEMBER})(?:(?!\])(?>{_MEMBER}))*+)\]|\*+|\\.|.", re.DOTALL
)
_CLASSES: Final = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\0-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_ANY_NAME: Final = "[^/]*"
_ANY_FOLDERS: Final = "(?:[^/]*+/)*"


def glob_regex(glob: str) -> str:
    """It matches a whole path, and has no groups. Raises ValueError if the glob is malformed."""
    names: list[list[re.Match[str]]] = [[]]
    # Before an escaped slash, `**` stands for at least one folder.
    for token in _TOKEN.finditer(re.sub(r"(?<![^/])\*\*++\\/", "**/*/", glob)):
        if token[0] in ("[", "\\"):
            raise ValueError(glob)
        if token[0] in ("/", "\\/"):
            names.append([])
        else:
            names[-1].append(token)
    # The stretches of names that lie between one `**` and the next.
    stretches: list[list[str]] = [[]]
    for position, tokens in enumerate(names, 1):
        is_last = position == len(names)
        is_any_depth = len(tokens) == 1 and tokens[0][0].startswith("**")
        if is_any_depth:
            stretches.append([])
        if is_last or not is_any_depth:
            stretches[-1].append(_name(tokens) + (r"\Z" if is_last else "/"))
    return _joined(_ANY_FOLDERS, stretches)


def _name(tokens: list[re.Match[str]]) -> str:
    pieces: list[list[str]] = [[]]
    for token in tokens:
        if token["members"]:
            members = "".join(map(_member, re.findall(_MEMBER, token["members"], re.DOTALL)))
            pieces[-1].append(f"(?!/)[{'^' * bool(token['not'])}{members}]")
        elif token[0].startswith("*"):
            pieces.append([])
        else:
            pieces[-1].append("[^/]" if token[0] == "?" else re.escape(token[0][-1]))
    return _joined(_ANY_NAME, pieces)


def _member(groups: tuple[str, str, str]) -> str:
    name, first, last = groups
    if first:  # A range that runs backwards still matches its first character.
        return f"{re.escape(first[-1])}-{re.escape(max(first[-1], last[-1:]))}"
    if name not in _CLASSES:
        raise ValueError(name)
    return _CLASSES[name]


def _joined(gap: str, pieces: list[list[str]]) -> str:
    first, *rest = map("".join, pieces)
    middle = "".join(f"(?>{gap}?{piece})" for piece in rest[:-1])
    return first + middle + (gap + rest[-1] if rest else "")
