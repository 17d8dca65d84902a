"""What the probe reads from the driver, as it travels in JSON. None means unknown.

After an upgrade in place, an older agent reads a newer probe's JSON, so the keys must stay.
"""

from typing import Any, Literal, NotRequired, TypedDict


class GpuDevice(TypedDict):
    """Something that work can be given: a whole physical GPU, or a MIG slice of one."""

    uuid: str
    model: str | None
    # Less the driver's reserve.
    memory_bytes: int | None
    unified_memory: bool
    # Each process's PID and memory.
    processes: list[tuple[int, int | None]] | None
    # The PID of each process that is known to have kept it busy lately, and its percentage.
    process_percents: NotRequired[list[tuple[int, float]]]
    # The fields of GpuUsage that could be read.
    usage: dict[str, Any]
    # A slice's place in its card. Several slices may share a GPU instance.
    gpu_instance: int | None
    compute_instance: int | None


class XidEvent(TypedDict):
    """An error that the driver raised, with the MIG instances that it blames, if any."""

    xid: int
    gpu_instance: int | None
    compute_instance: int | None


class PhysicalGpu(TypedDict):
    """One card, with its health counters and the devices that it offers."""

    uuid: str
    index: int
    # The N of /dev/nvidiaN, which need not be its index.
    minor: int | None
    pci_address: str | None
    # The card itself or, in MIG mode, its slices.
    devices: list[GpuDevice]
    # The name of a Gpu.Link, by the other card's UUID.
    links: dict[str, str]
    uncorrected_errors: int | None
    # What is wrong with the remapping of its memory's rows; "" if nothing is.
    remap_trouble: str | None
    compute_mode: Literal["default", "exclusive", "prohibited"] | None
    # Those raised since the last reading.
    xid_events: list[XidEvent]
    # Their numbers alone, for the first release's agent.
    xids: list[int]


class ProbeRequest(TypedDict, total=False):
    """What the agent asks of one reading. The first release's agent sends an empty line."""

    # The indexes of the cards to let go of, so that they can be reset.
    skip: list[int]
    # The UUIDs of the other cards. If one of them is not found, no card is skipped.
    expect: list[str]


class ProbeReading(TypedDict, total=False):
    """One answer of the probe: either every card that could be read, or an error."""

    cards: list[PhysicalGpu]
    # How many cards the driver counts, those that cannot be read included.
    count: int
    # The indexes of the cards that were not read, as the request asked.
    skipped: list[int]
    # In place of the above: why the driver cannot be read.
    error: str
    # With `error`: there is no driver at all.
    no_driver: bool
