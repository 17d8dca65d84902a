"""Noticing shell syntax in a workload, where no shell will read it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

# These are compiled at their first use, which a submit from flags never comes to.
_QUOTED: Final = r"""(?s)'[^']*'|"[^"]*"|\\."""
_HOME: Final = r"(^|[=:])~($|[\w.-]*/)"
_VARIABLE: Final = r"\$[A-Za-z_{(]"
_OPERATOR: Final = r"^(\|\|?|&&?|;|<|[12&]?>.*)$"
_IN_WORD: Final = rf"{_HOME}|{_VARIABLE}|{_OPERATOR}|\*"
# Narrower, as a password may hold any of these characters.
_IN_VALUE: Final = r"(^|:)~/|(^|[:/])\$\{?[A-Z_]+($|[}:/])"
# The script after `sh -c`, `bash -lc`, `python -c` or `perl -e` is for that program to read.
_BEFORE_SCRIPT: Final = r"\b([a-z]{0,2}sh|python[\d.]*|perl)( -\S+)* -[a-z]*[ce]$"


def unread_syntax(command: object, variables: object = None) -> Iterator[str]:
    """Yield a warning for the command, and one for the variables, if they seem to need a shell."""
    if word := next(filter(re.compile(_IN_WORD).search, _plain_words(command)), None):
        yield (
            f"no shell reads the command, so {word[:80]!r} is passed as it is; "
            "write the command as [sh, -c, '...'] to use one"
        )
    for name, value in variables.items() if isinstance(variables, Mapping) else ():
        if isinstance(value, str) and re.search(_IN_VALUE, value):
            yield f"no shell expands the ~ or $ in the variable {name!r}; write its value in full"
            return


def _plain_words(command: object) -> Iterator[str]:
    """Leave out what was quoted on purpose, and scripts."""
    if isinstance(command, str):
        command = re.sub(_QUOTED, "_", command).split()
    words = list(map(str, command)) if isinstance(command, Sequence) else []
    for position, word in enumerate(words):
        before = " ".join(words[max(0, position - 4) : position])
        if len(word.split()) == 1 and not re.search(_BEFORE_SCRIPT, before):
            yield word
