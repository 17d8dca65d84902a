"""Tracking the last good reading of each physical GPU, and detecting its faults."""

import secrets
from collections.abc import Collection
from typing import Any, Final, NamedTuple, TypedDict

from instance_manager.agent.inventory import xids
from instance_manager.agent.inventory.readings import (
    GpuDevice,
    PhysicalGpu,
    ProbeReading,
    ProbeRequest,
)
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.units import plural
from instance_manager.v1.node_pb2 import Gpu, GpuFault

_LOST: Final = "the driver has lost it; it may have fallen off the bus"
_PROHIBITED: Final = "its compute mode is prohibited; `nvidia-smi -c DEFAULT` changes that"


class FaultRecord(TypedDict):
    """A GPU's latest fault. The id lets the server tell a new fault from one that it has seen."""

    id: str
    reason: str


class GpuHistory(NamedTuple):
    """What the agent has learned of the machine's physical GPUs, by UUID.

    It is saved on disk under these field names, so that a restart neither forgets a lost GPU nor
    gives a fault a new id.
    """

    boot_id: str
    cards: dict[str, PhysicalGpu]
    lost: list[str]
    # Of cards, and of slices that have had one of their own since their card's last.
    faults: dict[str, FaultRecord]


def after_boot(history: GpuHistory | None, boot_id: str) -> GpuHistory:
    """Return the saved history as it applies now. The hardware may change with a reboot, so only
    the faults carry over one."""
    if history and history.boot_id == boot_id:
        return history
    return GpuHistory(boot_id, {}, [], history.faults if history else {})


def update(history: GpuHistory, reading: ProbeReading, settings: AgentSettings) -> GpuHistory:
    """Return the history with one more reading taken in."""
    before = history.cards
    seen = {card["uuid"]: _fill_gaps(card, before.get(card["uuid"])) for card in reading["cards"]}
    skipped = {uuid for uuid, card in before.items() if card["index"] in reading["skipped"]}
    unread = skipped.difference(history.lost)
    lost = [uuid for uuid in before if uuid not in seen and uuid not in unread]
    reasons = {uuid: _LOST for uuid in lost if uuid not in history.lost}
    for uuid, card in seen.items():
        reasons |= _new_faults(card, before.get(uuid), settings)
    faults = history.faults | {
        uuid: FaultRecord(id=secrets.token_hex(8), reason=reason)
        for uuid, reason in reasons.items()
    }
    cards = before | seen
    for uuid in reasons.keys() & cards.keys():
        for slice_uuid in {device["uuid"] for device in cards[uuid]["devices"]} - {uuid}:
            faults.pop(slice_uuid, None)
    return GpuHistory(history.boot_id, cards, lost, faults)


def next_request(
    history: GpuHistory, settings: AgentSettings, quarantined: set[str], claimed: Collection[str]
) -> ProbeRequest:
    """Ask the probe to let go of the cards that gim has no use for, since a card that is open
    cannot be reset. These are the excluded cards, and the quarantined ones that all have left."""
    left_out = set(settings.exclude_gpus)

    def is_unused(card: PhysicalGpu) -> bool:
        if left_out & {card["uuid"], str(card["index"])}:
            return True
        uuids = {device["uuid"] for device in card["devices"]}
        is_busy = uuids.intersection(claimed) or any(d["processes"] for d in card["devices"])
        return bool(uuids & quarantined) and uuids <= quarantined | left_out and not is_busy

    present = [card for uuid, card in history.cards.items() if uuid not in history.lost]
    skip = sorted(card["index"] for card in present if is_unused(card))
    expect = sorted(card["uuid"] for card in present if not is_unused(card))
    return ProbeRequest(skip=skip, expect=expect) if skip else ProbeRequest()


def offered(
    history: GpuHistory, settings: AgentSettings, ram_bytes: int
) -> list[tuple[Gpu, GpuDevice]]:
    """Return the GPUs that the node offers, each with its reading. Foreign processes are not filled
    in yet."""
    left_out = set(settings.exclude_gpus)
    pairs = [
        (card, device)
        for card in sorted(history.cards.values(), key=lambda card: card["index"])
        for device in card["devices"]
        if not left_out & {card["uuid"], str(card["index"]), device["uuid"]}
    ]
    gpus = []
    for card, device in pairs:
        memory = ram_bytes if device["unified_memory"] else device["memory_bytes"]
        fault = history.faults.get(device["uuid"]) or history.faults.get(card["uuid"])
        mode = card.get("compute_mode")  # A history that the first release saved has none.
        # Slices cannot talk to each other directly, so only whole cards have links.
        links = card["links"] if device["uuid"] == card["uuid"] else {}
        names = [links.get(other["uuid"], "LINK_UNKNOWN") for _, other in pairs]
        gpu = Gpu(
            uuid=device["uuid"],
            index=card["index"],
            model=device["model"] or "unknown",
            memory_bytes=memory and max(0, memory - settings.gpu_reserve_bytes),
            unified_memory=device["unified_memory"],
            mig_parent="" if device["uuid"] == card["uuid"] else card["uuid"],
            links=map(Gpu.Link.Value, names) if set(names) != {"LINK_UNKNOWN"} else (),
            unavailable=_LOST
            if card["uuid"] in history.lost
            else _PROHIBITED * (mode == "prohibited"),
            exclusive=mode == "exclusive" and not settings.mps,
            fault=GpuFault(**fault) if fault else None,
        )
        gpus.append((gpu, device))
    return gpus


def cuda_indexes(history: GpuHistory, count: int) -> dict[str, int]:
    """Return each GPU's index in PCI order, or nothing if CUDA might number them differently."""
    cards = list(history.cards.values())
    whole = all([device["uuid"] for device in card["devices"]] == [card["uuid"]] for card in cards)
    if history.lost or count != len(cards) or not whole:
        return {}
    return indexes_among(history, history.cards)


def indexes_among(history: GpuHistory, uuids: Collection[str]) -> dict[str, int]:
    """CUDA numbers the cards that it can open from 0, in PCI order. A MIG slice gets no index."""
    cards = [card for uuid, card in history.cards.items() if uuid in uuids]
    cards.sort(key=lambda card: (card["pci_address"] or "", card["index"]))
    return {card["uuid"]: index for index, card in enumerate(cards)}


def _fill_gaps(card: PhysicalGpu, before: PhysicalGpu | None) -> PhysicalGpu:
    """Keep the last value of each field that could not be read this time, so that a passing error
    does not resize or free a GPU."""
    if before is None:
        return card
    earlier = {device["uuid"]: device for device in before["devices"]}
    filled: PhysicalGpu = _with_earlier_values(card, before)
    filled["links"] = before["links"] | card["links"]  # Those to a skipped card are not read.
    filled["devices"] = [
        _with_earlier_values(device, earlier.get(device["uuid"], device))
        for device in card["devices"]
    ]
    return filled


def _with_earlier_values(fields: Any, earlier: Any) -> Any:
    return {name: earlier.get(name) if value is None else value for name, value in fields.items()}


def _new_faults(
    card: PhysicalGpu, before: PhysicalGpu | None, settings: AgentSettings
) -> dict[str, str]:
    """Return the reasons, by the UUID of the card or slice. Of several Xids, the first is kept."""
    reasons = {card["uuid"]: trouble} if (trouble := _memory_fault(card, before)) else {}
    for event in reversed(card["xid_events"]):
        if xids.is_fault(event["xid"], settings):
            reason = f"the driver raised Xid {event['xid']}"
            reasons |= dict.fromkeys(xids.struck(card, event), reason)
    return reasons


def _memory_fault(card: PhysicalGpu, before: PhysicalGpu | None) -> str:
    if card["remap_trouble"] and card["remap_trouble"] != (before and before["remap_trouble"]):
        return card["remap_trouble"]
    # The count falls when the driver reloads, and errors from before the first reading are not new.
    errors, earlier = card["uncorrected_errors"], before["uncorrected_errors"] if before else None
    if errors is not None and earlier is not None and errors > earlier:
        return plural(errors - earlier, "new uncorrected ECC error")
    return ""
