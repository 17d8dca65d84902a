"""Which GPUs a name or a size means. Everything that matches GPUs to requests uses this rule."""

import bisect
import functools
import re
from collections.abc import Iterable
from typing import Final, NamedTuple

from instance_manager.common.units import GIB, format_size
from instance_manager.v1.node_pb2 import Gpu

# The sizes that NVIDIA's cards are sold as, in GiB.
_LABELS: Final = (
    *(2, 3, 4, 5, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 72, 80, 94, 96),
    *(128, 141, 144, 180, 186, 288),
)
# ECC and the driver take up to 9% of a card. The rest of this leaves room for `--gpu-reserve`.
_MOST_MISSING: Final = 1 / 6
# Drivers, clouds and people disagree on these: "nvidia-tesla-t4" is a "Tesla T4".
_OPTIONAL_BRAND: Final = re.compile(r"(nvidia(?=.))?((geforce|tesla)(?=.*\d))?(rtx(?=a\d{4}))?")
# A declared model may run its brand and number together, as in "RTX4090".
_WORD: Final = re.compile(r"nvidia|geforce|tesla|rtx|gtx|[^\W_]+")
_SIZE: Final = re.compile(r"(\d+)gb")
_PROFILE: Final = re.compile(r"\dg\d+gb")
_LISTED: Final = 20


class GpuKind(NamedTuple):
    """What sets one GPU apart from another, as far as requests can tell."""

    model: str
    size: int  # 0 if unknown
    sliced: bool  # a MIG device


def kind_of(gpu: Gpu) -> GpuKind:
    return GpuKind(gpu.model, gpu.memory_bytes, bool(gpu.mig_parent))


def nominal_size(size: int) -> int:
    """The size on the label of a card that offers so many bytes: 24 GiB for an L4's 22."""
    at = bisect.bisect_left(_LABELS, size / GIB)
    is_near = at < len(_LABELS) and size > _LABELS[at] * GIB * (1 - _MOST_MISSING)
    return _LABELS[at] * GIB if is_near else size


@functools.lru_cache(maxsize=4096)
def name_matches(name: str, kind: GpuKind) -> bool:
    """Whether the name is made of whole words of the GPU's, however they are spaced or ordered.

    "rtx4090" finds "NVIDIA GeForce RTX 4090", and "a10" finds neither "A100" nor "A10G".
    """
    wanted = _OPTIONAL_BRAND.sub("", _squashed(name), count=1)
    # Otherwise "3g.40gb" would find the words of "A100-SXM4-40GB MIG 3g.20gb".
    profile = _PROFILE.search(wanted) if kind.sliced else None
    if not wanted or (profile and profile[0] not in _squashed(kind.model)):
        return False
    words, ends = _words_of(kind), {0}
    for start in range(len(wanted)):
        if start in ends:
            ends.update(start + len(word) for word in words if wanted.startswith(word, start))
    return len(wanted) in ends


def names_slice(name: str) -> bool:
    """Whether the name asks for MIG devices, by that word or by a profile such as 1g.5gb."""
    return bool(re.search(r"mig|(?<![^\W_])\dg(?![a-z])|\dg\.\d+gb", name.casefold()))


@functools.lru_cache(maxsize=4096)
def accepts(
    kind: GpuKind, models: tuple[str, ...], min_size: int = 0, as_slices: tuple[str, ...] = ()
) -> bool:
    """Whether a request may have such a GPU.

    A model or a size means a whole card. The exceptions are names of MIG devices, and the models
    in `as_slices`, of which there is no whole card.
    """
    if nominal_size(kind.size) < min_size:
        return False
    if not models:
        return not (min_size and kind.sliced)
    return any(
        name_matches(name, kind)
        and (not kind.sliced or names_slice(name) or (name in as_slices and not min_size))
        for name in models
    )


def without_whole_cards(models: Iterable[str], kinds: Iterable[GpuKind]) -> tuple[str, ...]:
    """The models that match none of these GPUs but slices, if any."""
    whole = [kind for kind in kinds if not kind.sliced]
    return tuple(name for name in models if not any(name_matches(name, kind) for kind in whole))


def describe_kinds(kinds: Iterable[GpuKind]) -> str:
    """As in "NVIDIA L4 (24 GiB), Tesla T4 (16 GiB)"."""
    cards = sorted({(kind.model or "unnamed", nominal_size(kind.size)) for kind in kinds})
    shown = [model + f" ({format_size(size)})" * bool(size) for model, size in cards[:_LISTED]]
    return ", ".join(shown) + f" and {len(cards) - _LISTED} more" * (len(cards) > _LISTED)


def _squashed(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _words_of(kind: GpuKind) -> set[str]:
    """Its model's words. A card whose model states no size also answers to its nominal size."""
    words = set(_WORD.findall(kind.model.casefold()))
    sizes = [size[1] for size in map(_SIZE.fullmatch, words) if size]
    if kind.sliced:
        words.add("mig")
    elif kind.size and not sizes:
        sizes = [str(nominal_size(kind.size) // GIB)]
    # Ray writes "A100-40G". With one digit, that would be a MIG profile.
    units = ("gb", "gib", "g")
    return words | {size + unit for size in sizes for unit in units if unit != "g" or size[1:]}
