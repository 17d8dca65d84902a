"""Providers and pools that a program gives to its embedded server."""

import functools
from pathlib import Path

import pytest

from instance_manager import Client, InvalidInput, Machine, Provider, Server
from instance_manager.server.config.given import NOTHING_GIVEN, given_of
from instance_manager.server.config.reload import Reloader
from tests.support.waiting import wait_until

RACK = {"name": "rack", "provider": "rack", "max_machines": 1}


class Rack(Provider):
    def __init__(self, settings, cluster_id, data_dir, hosts=None):
        super().__init__(settings, cluster_id, data_dir)
        if "colour" in settings:
            raise InvalidInput("colour: there is no such setting")
        self.hosts = {} if hosts is None else hosts

    def launch(self, launch):
        name = launch.instance_id
        return self.hosts.setdefault(name, Machine(name, name, launch.pool))

    def machines(self):
        return list(self.hosts.copy().values())

    def terminate(self, machine_id):
        self.hosts.pop(machine_id, None)


@pytest.mark.parametrize("is_ready_made", [False, True])
def test_a_given_pool_has_machines_until_it_is_left_out_on_purpose(tmp_path, is_ready_made):
    make = functools.partial(Rack, hosts=(hosts := {}))
    providers = {"rack": make({}, "mine", tmp_path) if is_ready_made else make}
    server = functools.partial(Server, tmp_path, providers=providers)

    with server(pools=[RACK | {"min_machines": 1}]) as first:
        wait_until(lambda: hosts)
        with Client(first.admin_credentials) as client:
            wait_until(lambda: client.instances()[0].cloud_instance_id)
    with pytest.raises(InvalidInput, match="pool rack has launched machines"), server():
        pass
    assert [machine.pool for machine in hosts.values()] == ["rack"]
    with server(pools=[]):
        wait_until(lambda: not hosts)


def test_a_launch_that_returns_only_an_id_is_told_what_to_return(tmp_path):
    class Hasty(Rack):
        def launch(self, launch):
            return "host-1"

    server = Server(tmp_path, providers={"rack": Hasty}, pools=[RACK | {"min_machines": 1}])

    with server, Client(server.admin_credentials) as client:
        wait_until(lambda: "launch returned a str, not a Machine" in str(client.pools()))


def test_edits_of_the_file_may_use_a_given_provider_and_leave_the_given_pools(tmp_path):
    (file := tmp_path / "gim.yaml").write_text("pools: [{name: old}]")
    server = Server(tmp_path / "data", config=file, providers={"rack": Rack}, pools=[RACK])

    with server, Client(server.admin_credentials) as client:
        file.write_text("pools: [{name: new, provider: rack, max_machines: 1}]")
        wait_until(lambda: {pool.name for pool in client.pools().pools} == {"new", "rack"})


@pytest.mark.parametrize(
    ("before", "after", "pools", "error"),
    [
        ("pools: [{name: a, provider: rack, max_machines: 1}]", "pools: []", ["rack"], ""),
        ("pools: [{name: a, provider: rack, max_machines: 1}]", "", ["a", "rack"], "is empty"),
        ("limits: {machines: 1}", "", ["rack"], ""),
        ("", "pools: [{name: rack}]", ["rack"], "program's pools: two pools are named rack"),
    ],
)
def test_no_edit_removes_or_replaces_a_given_pool(tmp_path, before, after, pools, error):
    (file := tmp_path / "gim.yaml").write_text(before)
    reloader = Reloader(file, given_of({"rack": Rack}, [RACK]))

    file.write_text(after)
    reloader._reload(lambda _: None)

    assert list(reloader.applied.pools) == pools
    assert error in reloader.error and bool(error) == bool(reloader.error)


def test_a_pool_is_the_same_in_a_program_as_in_a_file(tmp_path):
    (file := tmp_path / "gim.yaml").write_text(
        "pools: [{name: a, provider: command, max_machines: 2, cpus: 1.5, labels: {row: 7},"
        " settings: {launch: [/bin/up], list: [ls], terminate: [down], options: {spot: true}}}]"
    )
    settings = {"launch": [Path("/bin/up")], "list": ("ls",), "terminate": ["down"]}
    pool = {"name": "a", "provider": "command", "max_machines": 2, "cpus": 1.5}
    pool |= {"labels": {"row": 7}, "settings": settings | {"options": {"spot": True}}}

    given = Reloader(None, given_of(None, [pool])).applied

    assert given.pools == Reloader(file, NOTHING_GIVEN).applied.pools


@pytest.mark.parametrize(
    ("providers", "pools", "words"),
    [
        ({"rack": Rack}, [RACK | {"max_machine": 1}], "^pools.0: .*did you mean 'max_machines'"),
        ({"rack": Rack}, [RACK | {"idle_timeout": 30}], "idle_timeout: .*with a unit"),
        ({"rack": Rack}, [RACK | {"settings": {"colour": "red"}}], "colour: there is no such"),
        ({"rack": Rack}, [RACK | {"settings": {"api": object()}}], "pools.0.settings.api: "),
        ({"rack": Rack}, [RACK, RACK], "^two pools are named rack"),
        ({"rack": Rack}, RACK, "expected a list"),
        ({"rack": Rack}, ["rack"], "expected a dict"),
        ([Rack], [RACK], "expected a dict by name"),
        ({"rakc": Rack}, [RACK], "use one of command, ec2, local, rakc"),
        ({"rack": lambda *_: None}, [RACK], "make it a Provider"),
        ({"rack": lambda: None}, [RACK], "cannot be used .TypeError"),
        ({"rack": Rack({}, "c", Path())}, [RACK | {"settings": {"a": 1}}], "ready-made"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, providers, pools, words):
    with (
        pytest.raises(InvalidInput, match=words),
        Server(tmp_path / "data", providers=providers, pools=pools),
    ):
        pass
    assert not (tmp_path / "data").exists()
