"""What every provider promises, and whether the checks notice a provider that breaks it."""

import functools
import itertools

import pytest

from instance_manager import InvalidInput, Machine, Provider, ProviderError, check_provider
from instance_manager.providers.registry import make_provider
from tests.providers.samples import EC2, fake_cloud, launch_of
from tests.support.slow import slow


@pytest.fixture(params=["local", "command", "ec2", "rack"])
def provider_and_settings(request, tmp_path, install):
    match request.param:
        case "local":
            settings = {}
        case "command":
            settings = fake_cloud(tmp_path / "cloud")
        case "ec2":
            request.getfixturevalue("aws")
            settings = EC2
        case "rack":
            install("rack = custom_provider:RackProvider")
            settings = {"folder": tmp_path, "hosts": ["gpu1", "gpu2", "gpu3"]}
    return request.param, settings


@pytest.mark.parametrize(
    "provider_and_settings", [slow("local"), slow("command"), "ec2", "rack"], indirect=True
)
def test_the_provider_keeps_the_contract(provider_and_settings):
    check_provider(*provider_and_settings, gpus="H100:2", timeout=10)


def test_an_id_that_is_no_machines_terminates_nothing(provider_and_settings, tmp_path, nowhere):
    """The contract leaves this out, since a faulty provider could do harm with such ids."""
    provider = make_provider(*provider_and_settings, "ours", tmp_path / "data")
    kept = provider.launch(launch_of("i-1", nowhere, pool="a pool"))
    try:
        for machine_id in ("i-0123456789abcdef0", "", "..", "*"):
            provider.terminate(machine_id)
        assert provider.machines() == [Machine(kept.id, "i-1", "a pool")]
    finally:
        provider.terminate(kept.id)


class Faulty(Provider):
    """A cloud in a dict from machines to their clusters, with one fault or none."""

    ids = itertools.count()

    def __init__(self, fault, cloud, settings, cluster_id, data_dir):
        super().__init__(settings, "mine" if fault == "own id" else cluster_id, data_dir)
        self.fault, self.cloud, self.known, self.last_listing = fault, cloud, {}, []
        if settings and fault != "takes any setting":
            raise InvalidInput("wrong" if fault == "vague" else f"{min(settings)} is unknown")
        if fault == "writes":
            (data_dir / "file").touch()

    def launch(self, launch):
        earlier = {"forgets": self.known, "ignores the cluster": self.cloud}
        for machine in list(earlier.get(self.fault, self._ours())):
            if machine.instance_id == launch.instance_id:
                return machine
        name = "m" if self.fault == "same id" and launch.pool == "burst" else f"m{next(self.ids)}"
        machine = Machine(name, launch.instance_id, "" if self.fault == "no tag" else launch.pool)
        self.cloud[machine] = self.known[machine] = self.cluster_id
        if self.fault == "times out":
            raise ProviderError(f"no answer to {launch.credentials}")
        return machine

    def machines(self):
        listing = list(self.cloud) if self.fault == "lists all" else self._ours()
        if self.fault == "lags":
            listing, self.last_listing = self.last_listing, listing
        return [] if self.fault == "lists none" else listing

    def terminate(self, machine_id):
        among = list(self.cloud) if self.fault == "terminates any" else self._ours()
        found = [machine for machine in among if machine.id == machine_id]
        if not found and self.fault == "terminates once":
            raise ProviderError("no such machine")
        for machine in found if self.fault != "never terminates" else ():
            del self.cloud[machine]

    def _ours(self):
        return [m for m, cluster in self.cloud.copy().items() if cluster == self.cluster_id]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("own id", "its cluster_id is 'mine'"),
        ("writes", "wrote to its data folder"),
        ("takes any setting", "accepted no_such_setting"),
        ("vague", "does not name no_such_setting"),
        ("no tag", "listed with its tags.*should be"),
        ("lists none", "listed with its tags.*it lists nothing"),
        ("lists all", "it lists production"),
        ("times out", r"ProviderError.*token: \[hidden\]"),
        ("terminates once", "may be repeated.*no such machine"),
        ("forgets", "no second machine.*launched both"),
        ("same id", "at the same time"),
        ("ignores the cluster", "Another cluster's"),
        ("terminates any", "Another cluster's"),
    ],
)
def test_a_fault_is_named_and_only_the_checks_own_machines_are_terminated(fault, words):
    before = {Machine("production", "burst-1", "burst"): "another"}
    cloud = dict(before)

    with pytest.raises(AssertionError, match=words):
        check_provider(functools.partial(Faulty, fault, cloud), timeout=0.01)

    assert cloud == before


def test_a_listing_may_lag():
    check_provider(functools.partial(Faulty, "lags", cloud := {}), timeout=10)

    assert cloud == {}


def test_machines_that_will_not_go_are_named():
    with pytest.raises(AssertionError, match=r"terminate by hand .* check-\w+-a .it still lists m"):
        check_provider(functools.partial(Faulty, "never terminates", {}), timeout=0.01)


def test_wrong_settings_are_no_broken_rule():
    with pytest.raises(InvalidInput, match="colour"):
        check_provider("local", {"colour": "red"})
