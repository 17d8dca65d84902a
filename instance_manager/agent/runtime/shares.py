"""Keeping JAX, which takes 75% of a card at once, to an attempt's share of it."""

import math
from collections.abc import Collection, Mapping
from typing import Final

from instance_manager.common.units import GIB

# Every JAX reads the first name. Newer ones read the second too, and refuse to start with both.
JAX_FRACTION: Final = "XLA_PYTHON_CLIENT_MEM_FRACTION"
NEWER_JAX_FRACTION: Final = "XLA_CLIENT_MEM_FRACTION"
# The CUDA context and the libraries' kernels lie outside JAX's pool, but count toward the share.
_OUTSIDE_POOL_BYTES: Final = GIB
_STEPS: Final = 10_000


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
    if not fractions or JAX_FRACTION in users_names or NEWER_JAX_FRACTION in users_names:
        return {}
    return {JAX_FRACTION: str(max(1, math.floor(min(fractions) * _STEPS)) / _STEPS)}
