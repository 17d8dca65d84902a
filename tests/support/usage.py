"""Asking a World what was used."""

from instance_manager.state.ledger.report import usage_report
from instance_manager.v1.queue_service_pb2 import GetUsageReportRequest


def report_of(world, **request):
    loop, asked = world.loop, GetUsageReportRequest(**request)
    snapshots, so_far = loop.cluster.snapshots, loop.readings.summary_so_far
    return usage_report(world.storage, snapshots.get, world.clock.now, asked, so_far)


def held(world, by="model", **request):
    """Held GPU-seconds by one field."""
    sums = {}
    for row in report_of(world, **request).gpus:
        sums[getattr(row, by)] = sums.get(getattr(row, by), 0) + row.held_gpu_seconds
    return {key: round(seconds, 4) for key, seconds in sums.items()}


def jump(world, seconds):
    """Let a long time pass in one step. Agents are heard before the loop runs."""
    world.clock.now += seconds
    world.settle()
