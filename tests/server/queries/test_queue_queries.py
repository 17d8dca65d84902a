from types import SimpleNamespace

from instance_manager.server.queries.pools import PoolQueries
from instance_manager.server.queries.queue import QueueQueries


def test_it_follows_a_busy_queue_only_for_a_while_after_a_question(world):
    scheduler = world.scheduler()
    queries = QueueQueries(world.loop, PoolQueries(world.loop, None), scheduler)

    def is_current_after(*busy_ticks):
        ticks = list(busy_ticks)

        def wait(seconds):
            if not ticks:
                return True
            if ticks.pop(0):
                world.queue()
            return False

        queries.follow(SimpleNamespace(wait=wait))
        return scheduler._follower.snapshot is world.snapshot

    assert not is_current_after(True, True)
    assert is_current_after(True, False)
    queries.pressure()
    assert is_current_after(True)
    world.advance(601)
    assert not is_current_after(True)
    assert queries.pressure().queued_jobs == 5
