"""How an attempt's variables differ when it can open only its own GPUs."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Final

from instance_manager.agent.inventory.readings import PhysicalGpu
from instance_manager.common.units import GIB

# Every JAX reads the first name. Newer ones read the second too, and refuse to start with both.
_JAX_NAMES: Final = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
# The CUDA context and the libraries' kernels lie outside JAX's pool, but count toward the share.
_OUTSIDE_POOL_BYTES: Final = GIB
_STEPS: Final = 10_000


def own_indexes(uuids: Collection[str], cards: Iterable[PhysicalGpu]) -> dict[str, int]:
    """CUDA numbers the cards that it can open from 0, in PCI order. A MIG slice gets no index."""
    own = [card for card in cards if card["uuid"] in uuids]
    own.sort(key=lambda card: (card["pci_address"] or "", card["index"]))
    return {card["uuid"]: index for index, card in enumerate(own)}


def jax_variables(
    claimed: Mapping[str, int], totals: Mapping[str, int], users_names: Collection[str]
) -> dict[str, str]:
    """Size JAX's pool to fit a share. JAX takes one fraction of each GPU's total memory.

    `claimed` and `totals` are bytes by UUID. A claim of 0 is a whole GPU.
    """
    fractions = [
        max(share - _OUTSIDE_POOL_BYTES, share / 2) / totals[uuid]
        for uuid, share in claimed.items()
        if share and totals.get(uuid)
    ]
    if not fractions or any(name in users_names for name in _JAX_NAMES):
        return {}
    return {_JAX_NAMES[0]: str(max(1, math.floor(min(fractions) * _STEPS)) / _STEPS)}
