"""What every provider promises. Each call to `make` is as a restarted server would make it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from instance_manager.common.errors import InvalidInput
from instance_manager.providers.base import Machine
from instance_manager.providers.registry import make_provider
from tests.providers.samples import EC2, fake_cloud, launch_of


@pytest.fixture(params=["local", "command", "ec2", "rack"])
def make(request, tmp_path, install, local):
    match request.param:
        case "local":
            return local
        case "command":
            settings = fake_cloud(tmp_path / "cloud")
        case "ec2":
            request.getfixturevalue("aws")
            settings = EC2
        case "rack":
            install("rack = custom_provider:RackProvider")
            settings = {"folder": str(tmp_path), "hosts": ["gpu1", "gpu2", "gpu3", "gpu4"]}
    return lambda cluster="ours", **more: make_provider(
        request.param, settings | more, cluster, tmp_path / "data"
    )


def test_a_machine_is_listed_with_its_tags_until_it_is_terminated(make, nowhere):
    provider = make()
    assert provider.machines() == []
    first = provider.launch(launch_of("i-1", nowhere))
    second = provider.launch(launch_of("i-2", nowhere, pool="other pool"))
    assert first == Machine(first.id, "i-1", "burst")
    assert second == Machine(second.id, "i-2", "other pool")

    restarted = make()
    assert set(restarted.machines()) == {first, second}
    restarted.terminate(first.id)
    assert restarted.machines() == [second]


def test_a_repeated_launch_makes_no_second_machine(make, nowhere):
    provider, launch = make(), launch_of("i-1", nowhere)
    machine = provider.launch(launch)
    assert make().launch(launch) == machine
    assert provider.machines() == [machine]


def test_concurrent_launches_each_get_a_machine(make, nowhere):
    provider, names = make(), ["i-1", "i-2", "i-3"]
    provider.machines()  # moto builds its account on first use, with no lock.
    with ThreadPoolExecutor(3) as threads:
        launched = list(threads.map(provider.launch, [launch_of(n, nowhere) for n in names]))
    assert [machine.instance_id for machine in launched] == names
    assert len({machine.id for machine in launched}) == 3
    assert set(provider.machines()) == set(launched)


def test_terminating_what_is_not_there_does_nothing(make, nowhere):
    provider = make()
    kept, ended = (provider.launch(launch_of(name, nowhere)) for name in ("i-1", "i-2"))
    for machine_id in (ended.id, ended.id, "i-0123456789abcdef0", "", "..", "*"):
        provider.terminate(machine_id)
    assert provider.machines() == [kept]


def test_another_clusters_machine_is_never_listed_reused_or_terminated(make, nowhere):
    ours, theirs = make(), make("theirs")
    machine = theirs.launch(launch_of("i-1", nowhere))
    assert ours.machines() == []
    ours.terminate(machine.id)
    ours.terminate(ours.launch(launch_of("i-1", nowhere)).id)
    assert theirs.machines() == [machine]


def test_an_unknown_setting_is_refused_by_name(make):
    with pytest.raises(InvalidInput, match="colour"):
        make(colour="red")


def test_checking_settings_writes_nothing(make, tmp_path):
    before = set(tmp_path.rglob("*"))
    make()
    assert set(tmp_path.rglob("*")) == before
