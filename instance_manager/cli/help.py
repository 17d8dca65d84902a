"""The list of commands in `gim --help`, grouped by task."""

import sys
from typing import Any, Final

from typer.core import TyperGroup

from instance_manager.cli.command_table import CommandTable
from instance_manager.cli.plain_values import take_short_cuts

# A new command must be added here, or the help leaves it out.
_SECTIONS: Final = {
    "Start a fleet": ("up", "server", "agent", "gateway", "doctor"),
    "Run work": ("run", "submit", "wait", "logs", "download", "cancel", "requeue", "resubmit"),
    "Reach into work": ("exec", "attach", "forward", "signal"),
    "Run files and services": ("apply", "scale", "restart", "rollback", "prune", "key"),
    "Inspect work": ("queue", "show", "top", "why", "pressure", "history", "usage"),
    "Manage the queue": ("hold", "release", "update", "reserve", "reservations", "unreserve"),
    "Inspect machines": ("nodes", "gpus", "pools", "instances"),
    "Maintain nodes": ("cordon", "uncordon", "drain", "remove-node", "clear-gpu"),
    "Administer the cluster": ("token", "events", "check", "backup", "restore", "resume"),
    "Move from Slurm": ("slurm",),
    "Try out a policy": ("simulate", "export-trace"),
}


class CommandsByTask(TyperGroup):
    """The top-level command. Its help lists each subcommand under a task, with a whole sentence."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{**settings, "commands": CommandTable()})

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        take_short_cuts(self, ctx)
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, names in _SECTIONS.items():
            # With no limit on its length, a summary is wrapped instead of being cut short.
            rows = [
                (name.ljust(width), self.commands[name].get_short_help_str(sys.maxsize))
                for name in names
            ]
            with formatter.section(heading):
                formatter.write_dl(rows)
