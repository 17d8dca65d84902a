"""The program of the agents that tests start. Unlike `gim agent`, it can set any AgentSettings."""

import asyncio
import contextlib
import json
import logging
import os
import pkgutil
import sys
from pathlib import Path

from instance_manager.agent.daemon import run_agent
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import GimError


def enter(arguments, variables, errors, new_interpreter, prefix=()):
    """Become an agent. This runs in a fork of a process that has already imported the agent."""
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
    if new_interpreter or prefix:
        command = [*prefix, sys.executable, "-P", __file__, *arguments]
        os.execvpe(command[0], command, variables)
    os.environ.clear()
    os.environ.update(variables)
    main(*arguments)


def _plant_bug(name, switch):
    """Make a function of the agent raise an odd error for as long as the file `switch` exists."""
    path, _, attribute = f"instance_manager.agent.{name}".rpartition(".")
    owner = pkgutil.resolve_name(path)
    real = getattr(owner, attribute)

    def buggy(*arguments, **keywords):
        if switch.exists():
            raise LookupError("planted\n\udcff")
        return real(*arguments, **keywords)

    setattr(owner, attribute, buggy)


def main(data_dir, credentials, options):
    logging.basicConfig(format="%(message)s")
    options = json.loads(options)
    options["artifact_dirs"] = [Path(each) for each in options.get("artifact_dirs", ())]
    for name, switch in options.pop("bugs", {}).items():
        _plant_bug(name, Path(switch))
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(run_agent(AgentSettings(Path(data_dir), Path(credentials), **options)))
    except GimError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
