"""The rules that every provider must keep, as checks that a plug-in's author can run.

They need no test framework. They may be run against a real cloud, so they use cluster ids that
nobody else has, and terminate only machines that they launched themselves.
"""

import contextlib
import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Final

from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import InvalidInput
from instance_manager.common.yaml_files.reading import as_typed
from instance_manager.providers.base import Launch, Machine, Provider
from instance_manager.providers.redact import redact
from instance_manager.providers.registry import ProviderMaker, make_provider

_LONGEST_PAUSE_SECONDS: Final = 5.0


def check_provider(
    provider: str | ProviderMaker,
    settings: Mapping[str, Any] | None = None,
    *,
    gpus: str = "",
    timeout: float = 120,
) -> None:
    """Try each rule on a provider, and raise AssertionError for the first that it breaks.

    `provider` is a class, a function with the same arguments, or an installed provider's name.
    This launches real machines with the shape `gpus`, at most three at a time, and terminates them
    whatever the outcome. `timeout` is how many seconds a listing may lag.
    """
    if isinstance(provider, Provider):
        raise InvalidInput("the checks make several providers; give the class, not an instance")
    typed = as_typed(settings or {}, "settings")
    name, given = (provider, {}) if isinstance(provider, str) else ("given", {"given": provider})

    with tempfile.TemporaryDirectory() as scratch, socket.socket() as unused:
        # The machines' agents keep trying this port, on which nothing listens.
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for number, (rule, check) in enumerate(_RULES.items()):
            (folder := Path(scratch, str(number))).mkdir()

            def make(cluster: str, more: Mapping[str, str], folder: Path = folder) -> Provider:
                return make_provider(name, {**typed, **more}, cluster, folder, given)

            trial = _Trial(make, folder, address, gpus, timeout)
            trial.provider()  # Wrong settings are the caller's mistake, and no broken rule.
            try:
                check(trial)
            except Exception as error:
                cause = str(error) if isinstance(error, AssertionError) else repr(error)
                raise AssertionError(f"{rule}: {redact(cause, trial.credentials)}") from error
            finally:
                trial.clean_up()


class _Trial:
    """One check's two clusters, and the machines that it has asked for."""

    def __init__(
        self,
        make: Callable[[str, Mapping[str, str]], Provider],
        folder: Path,
        address: str,
        gpus: str,
        timeout: float,
    ) -> None:
        self._make, self.folder, self._gpus, self._timeout = make, folder, gpus, timeout
        self._name = f"check-{secrets.token_hex(6)}"
        self.credentials = Credentials((address,), secrets.token_hex(16)).to_yaml()
        # The ids that launches returned, by cluster. One whose launch raised has an entry too.
        self._launched: dict[str, set[str]] = {}

    def provider(self, cluster: str = "a", **more: str) -> Provider:
        """A new object, as a restarted server would make."""
        return self._make(f"{self._name}-{cluster}", more)

    def launch(self, provider: Provider, number: int, pool: str = "burst") -> Machine:
        name = f"{self._name}-{number}"
        launched = self._launched.setdefault(provider.cluster_id, set())
        flags = ("--name", name)
        machine = provider.launch(Launch(name, pool, self._gpus, 0, 0, self.credentials, flags))
        _require(isinstance(machine, Machine), f"launch returned {machine!r}, not a Machine")
        launched.add(machine.id)
        expected = Machine(machine.id, name, pool)
        _require(bool(machine.id) and machine == expected, f"{machine} should be {expected}")
        return machine

    def expect(self, provider: Provider, *machines: Machine) -> None:
        """Wait until these are the provider's machines, apart from any that are being removed."""

        def difference() -> str:
            listed = _remaining(provider)
            if len(listed) == len(machines) and set(listed) == set(machines):
                return ""
            return f"it lists {_described(listed)}, and should list {_described(machines)}"

        self._wait_while(difference)

    def clean_up(self) -> None:
        problems = []
        for cluster, launched in self._launched.items():
            try:
                self._empty(self._make(cluster, {}), launched)
            except Exception as error:
                problems.append(f"{cluster} ({redact(str(error), self.credentials)})")
        _require(not problems, f"terminate by hand any machines of {' and '.join(problems)}")

    def _empty(self, provider: Provider, launched: set[str]) -> None:
        def terminate(machine_id: str) -> None:
            with contextlib.suppress(Exception):  # One failure must not leave the others running.
                provider.terminate(machine_id)

        # Those that are not listed are terminated too, as the listing may be what is wrong.
        for machine_id in launched:
            terminate(machine_id)

        def terminate_the_rest() -> str:
            # A faulty listing could hold anyone's machines.
            rest = [
                machine
                for machine in _remaining(provider)
                if machine.id in launched or machine.instance_id.startswith(self._name)
            ]
            for machine in rest:
                terminate(machine.id)
            return f"it still lists {_described(rest)}" if rest else ""

        self._wait_while(terminate_the_rest)

    def _wait_while(self, problem: Callable[[], str]) -> None:
        deadline, pause = time.monotonic() + self._timeout, 0.01
        while found := problem():
            _require(time.monotonic() < deadline, found)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _require(holds: bool, problem: str) -> None:
    if not holds:  # `python -O` would skip an assert statement.
        raise AssertionError(problem)


def _remaining(provider: Provider) -> list[Machine]:
    return [machine for machine in provider.machines() if machine.state != "terminating"]


def _described(machines: Iterable[Machine]) -> str:
    return ", ".join(sorted(f"{m.id} ({m.instance_id}, {m.pool})" for m in machines)) or "nothing"


def _check_creation(trial: _Trial) -> None:
    cluster = trial.provider().cluster_id
    _require(cluster.endswith("-a"), f"its cluster_id is {cluster!r}, not the one it was given")
    _require(not any(trial.folder.iterdir()), "it wrote to its data folder")


def _check_unknown_setting(trial: _Trial) -> None:
    try:
        trial.provider(no_such_setting="1")
    except InvalidInput as error:
        _require("no_such_setting" in str(error), f"`{error}` does not name no_such_setting")
    else:
        raise AssertionError("it accepted no_such_setting")


def _check_listing(trial: _Trial) -> None:
    provider = trial.provider()
    trial.expect(provider)
    first, second = trial.launch(provider, 1), trial.launch(provider, 2, "other-pool")
    trial.expect(restarted := trial.provider(), first, second)
    restarted.terminate(first.id)
    trial.expect(restarted, second)
    restarted.terminate(first.id)
    trial.expect(restarted, second)


def _check_repeated_launch(trial: _Trial) -> None:
    machine = trial.launch(provider := trial.provider(), 1)
    for repeater in (provider, trial.provider()):
        again = trial.launch(repeater, 1)
        _require(again == machine, f"it launched both {machine.id} and {again.id}")
    trial.expect(provider, machine)


def _check_concurrent_launches(trial: _Trial) -> None:
    trial.expect(provider := trial.provider())
    with ThreadPoolExecutor(3) as threads:
        launched = list(threads.map(lambda number: trial.launch(provider, number), (1, 2, 3)))
    _require(len({machine.id for machine in launched}) == 3, f"it returned {_described(launched)}")
    trial.expect(provider, *launched)


def _check_other_cluster(trial: _Trial) -> None:
    ours, theirs = trial.provider(), trial.provider("b")
    trial.expect(theirs, machine := trial.launch(theirs, 1))
    _require(machine not in ours.machines(), f"it lists {machine.id}")
    ours.terminate(machine.id)
    # A whole life of our own machine gives a wrong termination the time to show.
    trial.expect(ours, own := trial.launch(ours, 1))
    ours.terminate(own.id)
    trial.expect(ours)
    trial.expect(theirs, machine)


_RULES: Final[Mapping[str, Callable[[_Trial], None]]] = {
    "Making a provider must keep its cluster id and write nothing": _check_creation,
    "An unknown setting must be refused by name": _check_unknown_setting,
    "A machine must be listed with its tags until it is terminated, which may be repeated": (
        _check_listing
    ),
    "A repeated launch must make no second machine, even after a restart": _check_repeated_launch,
    "Launches at the same time must each get a machine": _check_concurrent_launches,
    "Another cluster's machine must never be listed, reused or terminated": _check_other_cluster,
}
