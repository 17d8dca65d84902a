"""The providers and pools that a program gives its embedded server, beside any config file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from instance_manager.common.errors import InvalidInput
from instance_manager.common.yaml_files.reading import as_typed
from instance_manager.providers.registry import GivenProviders


@dataclass(frozen=True)
class Given:
    """What a program adds to its server's config. It stays the same across reloads."""

    providers: GivenProviders = field(default_factory=dict)
    # Each is as an entry of the file's `pools` would be read. None if the program gave no list.
    pools: tuple[Any, ...] | None = None


NOTHING_GIVEN: Final = Given()


def given_of(providers: GivenProviders | None, pools: Iterable[Mapping[str, Any]] | None) -> Given:
    """Copy a program's arguments, so that changing them later changes nothing."""
    if not isinstance(providers, Mapping | None):
        raise InvalidInput('providers: expected a dict by name, such as {"rack": RackProvider}')
    if isinstance(pools, Mapping | str):
        raise InvalidInput('pools: expected a list of dicts, such as [{"name": "burst"}]')
    # Providers are promised text. A pool also keeps its launch settings, and so its machines, if it
    # is moved between the program and the file.
    typed = None if pools is None else tuple(as_typed(list(pools), "pools"))
    for number, pool in enumerate(typed or ()):
        if not isinstance(pool, dict):
            raise InvalidInput(f'pools.{number}: expected a dict, such as {{"name": "burst"}}')
    return Given(dict(providers or {}), typed)
