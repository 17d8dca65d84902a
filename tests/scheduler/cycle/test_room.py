"""`Room` restates `NodeFit`'s rule for one node at a time, and must agree with it."""

import random
from collections import Counter

from instance_manager.common.amounts import Amounts
from instance_manager.common.units import GIB
from instance_manager.scheduler.cycle.room import RoomIndex
from instance_manager.scheduler.cycle.start_estimate import ReservedCapacity, excluding
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.resources.node import subtract, taken_whole
from instance_manager.scheduler.resources.node_table import table_of
from instance_manager.scheduler.resources.request import request_of
from instance_manager.v1.node_pb2 import Node
from tests.scheduler.test_fast_paths import DECLARED, GPU_REQUESTS, ODD_GPUS
from tests.support.world import inventory, submission

NEEDS = [{}, {}, {"cpus": 6}, {"memory": "50GiB"}, {"resources": "fpga=1"}, {"exclude": "n"}]
REQUESTS = [
    request_of(submission(**gpus | needs)[0], False)
    for gpus in [*GPU_REQUESTS, {"gpu_memory": "40GiB"}]
    for needs in NEEDS
]


def random_node(draw):
    gpus = [draw.choice(ODD_GPUS) if draw.random() < 0.2 else {} for _ in range(4)]
    offered = inventory("n", gpus, cpus=8, memory=64 * GIB, named_resources=draw.choice(DECLARED))
    return Node(name="n", state=Node.READY, cordoned=draw.random() < 0.1, inventory=offered)


def random_free(draw, info):
    amounts = Amounts(draw.choice([0, 2000, 3000]), draw.choice([0, 14, 15]) * GIB)
    gpus = [(draw.randrange(4), draw.choice([0, 40, 41]) * GIB) for _ in range(draw.randrange(5))]
    free = subtract(info, info.empty, amounts, gpus)
    return taken_whole(free) if draw.random() < 0.1 else free


def test_a_node_has_room_exactly_when_the_filters_pass_it():
    draw, answers = random.Random(0), Counter()
    for _ in range(150):
        table = table_of([random_node(draw)])
        index, info, requests = RoomIndex(table), table.infos[0], draw.sample(REQUESTS, 8)
        for request in requests:
            index.watch(request)
        # As after a job's end there, so that a node which never had room is looked at too.
        table.freed_count += 1
        table.freed.append(0)
        # Those that need rarer rules are not watched.
        rooms = list(filter(None, map(index.get, requests)))
        table.set_free(0, random_free(draw, info))
        caps = [random_free(draw, info) for _ in range(draw.choice([1, 2]))]
        reserved = [ReservedCapacity({0: cap}, 0, "") for cap in caps]

        found = [(room.exists(), room.exists_outside(reserved)) for room in rooms]

        now = [NodeFit(table, room.request).nodes[0] for room in rooms]
        with excluding(table, reserved):
            outside = [NodeFit(table, room.request).nodes[0] for room in rooms]
        assert found == list(zip(now, outside, strict=True))
        answers.update(found)
    assert len(answers) == 3
    assert min(answers.values()) > 50
