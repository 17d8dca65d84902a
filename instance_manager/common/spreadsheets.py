"""Writing names into CSV files that people open in spreadsheets."""

import re
from typing import Final

# The names that a spreadsheet leaves alone start with a letter, and are no truth value or date.
_MONTHS: Final = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_PLAIN_TEXT: Final = re.compile(rf"(?!(?:true|false)\s*$|(?:{_MONTHS})[a-z]*\W*\d)[^\W\d]", re.I)


def text_cell(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would take for anything but text."""
    return name if not name or _PLAIN_TEXT.match(name) else f"'{name}"
