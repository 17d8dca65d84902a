"""Tables of options, and reading a command line by the rules of getopt_long."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Final, NamedTuple

from instance_manager import InvalidInput
from instance_manager.slurm import messages


class Treatment(enum.Enum):
    """What a command does with an option."""

    HONOURED = "honoured"
    # It has no effect, and gets one warning.
    HARMLESS = "ignored"
    REFUSED = "refused"


class Option(NamedTuple):
    """One row of a command's table."""

    name: str
    letter: str
    # "" for none, "=" for a value that is required, and "[=]" for one that is optional.
    takes: str
    treatment: Treatment
    # What it does, why it is ignored, or what to do instead.
    note: str


def _rows(treatment: Treatment, spellings: str, note: str) -> list[Option]:
    """Spellings are separated by spaces, and look like `J|job-name=`, `exclusive[=]` or `wait`."""
    rows = []
    for spelling in spellings.split():
        letter, _, long = spelling.rpartition("|")
        name = long.rstrip("[=]")
        rows.append(Option(name, letter, long[len(name) :], treatment, note))
    return rows


def honoured(spellings: str, note: str = "") -> list[Option]:
    return _rows(Treatment.HONOURED, spellings, note)


def harmless(spellings: str, why: str) -> list[Option]:
    return _rows(Treatment.HARMLESS, spellings, why)


def refused(spellings: str, instead: str) -> list[Option]:
    return _rows(Treatment.REFUSED, spellings, instead)


# Every command has these. A table may list `h|help` to give it a letter.
_STANDARD: Final = honoured("help usage V|version")

Given = list[tuple[Option, str]]


class Asked(Exception):
    """The command line asks for the help or the version, which the entry point prints."""

    def __init__(self, option: str) -> None:
        self.option = option


def scan(
    table: Iterable[Option], words: Sequence[str], *, permute: bool = False
) -> tuple[Given, list[str]]:
    """The options in order, each with its value or "", and the operands.

    Options end at the first operand, unless `permute` lets them stand anywhere.
    """
    rows = [*_STANDARD, *table]
    by_name, by_letter = {o.name: o for o in rows}, {o.letter: o for o in rows}
    given: Given = []
    operands: list[str] = []
    rest = iter(words)

    def take(option: Option, attached: str | None) -> None:
        if attached is not None and not option.takes:
            raise InvalidInput(f"option '--{option.name}' doesn't allow an argument")
        if attached is None and option.takes == "=" and (attached := next(rest, None)) is None:
            raise InvalidInput(f"option '--{option.name}' requires an argument")
        if any(option.name == standard.name for standard in _STANDARD):
            raise Asked(option.name)
        given.append((option, attached or ""))

    for word in rest:
        if word == "--":
            operands += rest
        elif word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            take(by_name.get(name) or _abbreviated(name, by_name), value if equals else None)
        elif word.startswith("-") and word != "-":
            for after, letter in enumerate(word[1:], 2):
                if not (option := by_letter.get(letter)):
                    raise InvalidInput(f"invalid option -- '{letter}'")
                take(option, word[after:] or None if option.takes else None)
                if option.takes:
                    break
        else:
            operands += [word] if permute else [word, *rest]
    return given, operands


def _abbreviated(name: str, by_name: dict[str, Option]) -> Option:
    matches = [full for full in by_name if name and full.startswith(name)]
    if not matches:
        raise InvalidInput(f"unrecognized option '--{name}'")
    if len(matches) > 1:
        choices = " ".join(f"'--{full}'" for full in matches)
        raise InvalidInput(f"option '--{name}' is ambiguous; possibilities: {choices}")
    return by_name[matches[0]]


def accept(given: Given, warn: Callable[[str], None] = messages.warn) -> dict[str, str]:
    """Each option's last value, by its long name. It refuses, and warns, as the table says."""
    ignored: dict[str, dict[str, None]] = {}
    for option, _ in given:
        if option.treatment is Treatment.REFUSED:
            raise InvalidInput(f"--{option.name} is not supported; {option.note}")
        if option.treatment is Treatment.HARMLESS:
            ignored.setdefault(option.note, {})[f"--{option.name}"] = None
    for why, names in ignored.items():
        warn(f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} ignored: {why}")
    values: dict[str, str] = {}
    for option, value in given:
        values.pop(option.name, None)  # Of two opposite options, the later then comes last.
        values[option.name] = value
    return values


def parse(
    table: Iterable[Option], words: Sequence[str], *, permute: bool = False
) -> tuple[dict[str, str], list[str]]:
    """`scan` and then `accept`, for a command whose options come only from its command line."""
    given, operands = scan(table, words, permute=permute)
    return accept(given), operands


def help_text(usage: str, table: Sequence[Option]) -> str:
    lines = [f"Usage: {usage}", "", "This is gim's version of the command. See docs/slurm.md."]
    for treatment in Treatment:
        if rows := [option for option in table if option.treatment is treatment]:
            lines += ["", f"Options that are {treatment.value}:"]
        for name, letter, takes, _, note in rows:
            spelling = f"{f'-{letter},' if letter else '':3} --{name}{takes.replace('=', '=VALUE')}"
            lines.append(f"  {spelling:32} {note}".rstrip())
    return "\n".join(lines)
