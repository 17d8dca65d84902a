"""Rewrite the tables of Slurm's options in docs/migrating.md from the commands' own."""

import importlib
import re
from pathlib import Path

from instance_manager.slurm import COMMANDS
from instance_manager.slurm.options import Treatment

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"
_GENERATED = re.compile(r"(<!-- python -m tools.slurm.option_table -->\n).*?(<!-- end -->)", re.S)


def table_of(command):
    """Options that share a treatment and a note share a row."""
    options = importlib.import_module(f"instance_manager.slurm.{command}").OPTIONS
    lines = [f"#### {command}", "", "| Options | Are | Note |", "|---|---|---|"]
    for treatment in Treatment:
        by_note = {}
        for option in options:
            if option.treatment is treatment:
                letter = f"`-{option.letter}`/" if option.letter else ""
                by_note.setdefault(option.note, []).append(f"{letter}`--{option.name}`")
        for note, names in by_note.items():
            cell = re.sub(r"[|<*]", r"\\\g<0>", note)
            lines.append(f"| {', '.join(names)} | {treatment.value} | {cell} |")
    return "\n".join(lines)


def current_page():
    tables = "\n\n".join(map(table_of, COMMANDS))
    page, count = _GENERATED.subn(lambda m: f"{m[1]}\n{tables}\n\n{m[2]}", PAGE.read_text())
    assert count == 1, f"{PAGE} has lost the comments around its tables"
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
