"""An attempt's summary of usage, from its agent's report to its record."""

import math

from instance_manager.v1.readings_pb2 import UsageSummary

SUMMARY = UsageSummary(sampled_seconds=60, mean_cpu_milli=0, peak_memory_bytes=2**30)


def end_with(world, job, usage, code=0):
    """Returns how many commits that took."""
    status = world.attempts["a"][world.get(job).replicas[0].attempt_id]
    if usage:
        status.usage.CopyFrom(usage)
    before = world.snapshot.version
    world.exit(job, code)
    return world.snapshot.version - before


def test_summary_is_stored_by_the_commit_that_ends_the_attempt(world):
    world.add_node("a", 1)
    plain = end_with(world, without := world.submit(gpus=1), None)
    assert end_with(world, job := world.submit(gpus=1), SUMMARY) == plain > 0
    assert world.get(job).ended[0].parts[0].usage == SUMMARY
    assert not world.get(without).ended[0].parts[0].HasField("usage")


def test_earlier_attempts_keep_their_summaries(world):
    world.add_node("a", 1)
    end_with(world, job := world.submit(gpus=1, retries=1), SUMMARY, code=1)
    world.advance(60)
    end_with(world, job, None)
    assert world.get(job).earlier[0].parts[0].usage == SUMMARY


def test_summary_is_held_to_its_limits(world):
    world.add_node("a", 1)
    wild = UsageSummary(sampled_seconds=math.nan, mean_gpu_percent=900)
    wild.MergeFromString(b"\xfa\x01\x03big")  # A field that this release does not know.
    end_with(world, job := world.submit(gpus=1), wild)
    assert world.get(job).ended[0].parts[0].usage == UsageSummary(mean_gpu_percent=100)
