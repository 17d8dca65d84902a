"""A fixed workload that tells how fast the machine is at the moment. It uses none of gim's code.

A shared machine's speed varies twofold from minute to minute. A figure that lies near its limit is
therefore divided by this workload's time in the same spell, and given as it would be at the
standard speed. `tools.bench.calibrate` finds STANDARD_SECONDS, and must be run again if the
workload changes.
"""

import contextlib
import functools
import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable

import numpy as np
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

# The CPU time of `_workload` at the standard speed: that of a machine on which the first release's
# `pack` makes 8,300 placements a CPU-second.
STANDARD_SECONDS = 0.00194
# What the table calls a limit whose figure has been converted.
STANDARD_LIMIT = "limit, standard speed"

_RECORDS, _PER_SAMPLE = 100_000, 200


@functools.cache
def _workload() -> Callable[[], None]:
    """The kinds of work that a server does: messages, look-ups, small objects and small arrays.

    A busy neighbour slows a program partly through the caches, so the data is larger than those.
    A run keeps no containers, as the cost of a garbage collection would depend on the process.
    """
    records = [
        FieldDescriptorProto(name=f"field{n}", number=n, json_name="x" * 100).SerializeToString()
        for n in range(_RECORDS)
    ]
    by_name = {f"field{n}": (n, str(n)) for n in range(_RECORDS)}
    costs = np.arange(2_000 * 1_000, dtype=np.float32).reshape(2_000, 1_000) % 97
    order = itertools.cycle(random.Random(0).sample(range(_RECORDS), _RECORDS))

    def run() -> None:
        for position in itertools.islice(order, _PER_SAMPLE):
            record = FieldDescriptorProto.FromString(records[position])
            number, record.type_name = by_name[record.name]
            free = sorted([(number * slot) % 7 for slot in range(8)])
            record.number = int((costs[number % len(costs)] + costs[free[-1]]).argmin())
            record.SerializeToString()

    return run


class Reference:
    """Times the workload beside one measurement."""

    def __init__(self) -> None:
        self._run = _workload()
        self.samples: list[float] = []

    def sample(self) -> None:
        began = time.thread_time()
        self._run()
        self.samples.append(time.thread_time() - began)

    @contextlib.contextmanager
    def sampling(self):
        """For work that runs in another process. It takes a few percent of a core."""
        done = threading.Event()

        def repeat() -> None:
            self.sample()
            while not done.wait(0.05):
                self.sample()

        (thread := threading.Thread(target=repeat)).start()
        try:
            yield self
        finally:
            done.set()
            thread.join()

    def standard(self, cost: float) -> float:
        """What a time, or a share of a core, would have been at the standard speed."""
        return cost * STANDARD_SECONDS / statistics.fmean(self.samples)
