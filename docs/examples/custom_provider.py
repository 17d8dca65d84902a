"""A provider plug-in for a rack of hosts that share a folder with the server.

A host is in use while FOLDER/HOST.json exists. The site's own boot service watches for that file,
powers the host on, and starts `gim agent` with the credentials and flags in it.
"""

import contextlib
import dataclasses
import fcntl
import json
from pathlib import Path

from instance_manager import InvalidInput, Machine, NoCapacity, Provider, ProviderError


class RackProvider(Provider):
    def __init__(self, settings, cluster_id, data_dir):
        super().__init__(settings, cluster_id, data_dir)
        for key in settings.keys() ^ {"folder", "hosts"}:
            raise InvalidInput(f"{key}: the settings are `folder` and `hosts`; give just those")
        if not isinstance(settings["hosts"], list):
            raise InvalidInput("hosts: expected a list, such as [gpu1, gpu2]")
        self._folder, self._hosts = Path(settings["folder"]), settings["hosts"]

    def launch(self, launch):
        with self._tickets() as tickets:
            for machine in self._ours(tickets):
                if machine.instance_id == launch.instance_id:
                    return machine
            host = next((host for host in self._hosts if host not in tickets), None)
            if host is None:
                raise NoCapacity("every host of the rack is in use")
            draft = self._folder / "draft"
            draft.touch(0o600)
            ticket = {"cluster_id": self.cluster_id, **dataclasses.asdict(launch)}
            draft.write_text(json.dumps(ticket))
            # One step creates the machine and its tags, so no crash can part them.
            draft.replace(self._folder / f"{host}.json")
            return Machine(host, launch.instance_id, launch.pool)

    def machines(self):
        with self._tickets() as tickets:
            return self._ours(tickets)

    def terminate(self, machine_id):
        with self._tickets() as tickets:
            if any(machine.id == machine_id for machine in self._ours(tickets)):
                (self._folder / f"{machine_id}.json").unlink()

    def _ours(self, tickets):
        return [
            Machine(host, ticket["instance_id"], ticket["pool"])
            for host, ticket in tickets.items()
            if ticket["cluster_id"] == self.cluster_id
        ]

    @contextlib.contextmanager
    def _tickets(self):
        """Every host's ticket, under a lock. A folder that is not mounted is an error."""
        try:
            with (self._folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                paths = self._folder.glob("*.json")
                yield {path.stem: json.loads(path.read_bytes()) for path in paths}
        except (OSError, ValueError) as error:
            raise ProviderError(f"cannot use {self._folder}: {error}") from error
