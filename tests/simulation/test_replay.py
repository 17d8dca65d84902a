import random

import pytest

from instance_manager.scheduler.scheduler import scheduler_without_fast_paths
from instance_manager.simulation.baselines import fgd
from instance_manager.simulation.fleet import scheduler_for
from instance_manager.simulation.replay import replay
from instance_manager.simulation.trace import Arrival, Stay, TraceNode
from tests.support.slow import seeds, slow

NODES = [
    TraceNode(f"n{n}", cpus * 1000, 64, gpus, model)
    for n, (cpus, gpus, model) in enumerate(
        [(16, 4, "T4"), (8, 2, "T4"), (32, 4, "A10"), (8, 1, "A10"), (8, 0, "")]
    )
]
SHAPES = [
    (6000, 8, 0, 0, ()),
    (1000, 8, 1, 300, ()),
    (2000, 30, 1, 600, ("T4",)),
    (4000, 8, 1, 1000, ()),
    (4000, 8, 1, 1000, ("A10",)),
    (7000, 8, 2, 1000, ()),
    (12000, 8, 4, 1000, ()),
]


@pytest.mark.parametrize("strategy", ["pack", slow("fgd")])
@pytest.mark.parametrize("seed", seeds(8, quick=[0]))
def test_fast_paths_change_no_start_on_a_busy_fleet(seed, strategy):
    draw = random.Random(seed)
    arrivals = [Arrival(f"w{n}", *draw.choice(SHAPES)) for n in range(100)]
    stays = [Stay(10 * n, draw.randrange(150)) for n in range(100)]
    general = scheduler_without_fast_paths()
    if strategy == "fgd":
        general._cache.scoring.strategies["pack"] = fgd(NODES, arrivals)

    starts = list(replay(NODES, arrivals, stays, scheduler_for(strategy, NODES, arrivals)))

    assert starts == list(replay(NODES, arrivals, stays, general))
    assert sum(start.at > stays[start.row].arrives_at for start in starts) > 15
