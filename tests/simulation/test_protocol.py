import math
import random
from collections import Counter

import pytest

from instance_manager.simulation.fleet import Spot, scheduler_for
from instance_manager.simulation.packing import pack_in_order, summarise_packing
from instance_manager.simulation.trace import Arrival, TraceNode

NODES = [
    TraceNode(f"n{i}", cpus * 1000, 0, gpus, model)
    for i, (cpus, gpus, model) in enumerate([(64, 8, "A"), (16, 2, "B"), (32, 4, "A")] * 8)
]
KINDS = [(0, 0, ()), (1, 200, ()), (1, 450, ()), (1, 800, ()), (1, 1000, ("B",)), (2, 1000, ())]


def trace(seed, count):
    draw = random.Random(seed)
    return [Arrival("", draw.choice([2000, 7000]), 0, *draw.choice(KINDS)) for _ in range(count)]


def test_allocation_is_averaged_over_the_steps_at_each_level_of_demand():
    nodes = [TraceNode("n", 0, 0, 100, "A")]
    asks = [(10, 1000), (89, 1000), (1, 600), (1, 600), (30, 1000)]
    arrivals = [Arrival("", 0, 0, *ask, ()) for ask in asks]
    spot = Spot("n", ())

    result = summarise_packing(nodes, arrivals, [None, spot, spot, spot, None])

    assert result == pytest.approx((3, 90.2, 89.9, 90.2, 1, 1))


def fgd_by_definition(nodes, arrivals):
    classes, counts = {}, Counter(arrivals)
    for kind, count in counts.most_common():
        if sum(classes.values()) < 0.95 * len(arrivals):
            classes[kind] = count

    def fits(ask, node, cpu, free):
        has_gpus = sum(milli >= ask.gpu_milli for milli in free) >= ask.gpus
        return ask.cpu_milli <= cpu and has_gpus and node.model in (ask.models or node.model)

    def fragmentation(node, cpu, free):
        return sum(
            count
            * sum(g for g in free if not (k.gpus and fits(k, node, cpu, free) and g >= k.gpu_milli))
            for k, count in classes.items()
        ) / sum(classes.values())

    rooms = {node: (node.cpu_milli, [1000] * node.gpus) for node in nodes}
    for ask in arrivals:
        options = []
        for node, (cpu, free) in rooms.items():
            slots = [slot for slot, milli in enumerate(free) if milli >= ask.gpu_milli]
            for taken in [[slot] for slot in slots] if ask.gpus == 1 else [slots[: ask.gpus]]:
                if fits(ask, node, cpu, free):
                    left = [g - ask.gpu_milli * (slot in taken) for slot, g in enumerate(free)]
                    room = cpu - ask.cpu_milli, left
                    growth = fragmentation(node, *room) - fragmentation(node, cpu, free)
                    points = int(100 / (1 + math.exp(round(growth, 6) / 1000)))
                    options.append((points, node, taken, room))
        if not options:
            yield None
            continue
        _, node, taken, rooms[node] = max(options, key=lambda option: option[0])
        yield Spot(node.name, tuple(taken))


@pytest.mark.slow
def test_fgd_places_as_its_definition_says():
    arrivals = trace(0, 220)

    spots = list(pack_in_order(NODES, arrivals, scheduler_for("fgd", NODES, arrivals)))

    assert spots == list(fgd_by_definition(NODES, arrivals))
    assert None in spots


def test_pack_places_the_start_of_a_trace_the_same_whatever_follows():
    start = trace(1, 100)

    def first_spots(arrivals):
        return list(pack_in_order(NODES, arrivals, scheduler_for("pack", NODES, arrivals)))[:100]

    assert first_spots(start + start) == first_spots(start + [start[0]._replace(gpus=8)] * 100)
