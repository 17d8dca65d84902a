import pytest

NOT_AN_INDEX = "ValueError: invalid literal for int() with base 10: '{}'\n"
IGNORED = (
    "Detected VISIBLE_DEVICES=0 but ignoring it because one or several of "
    "--include/--exclude/--num_gpus/--num_nodes cl args were used.\n"
)


@pytest.mark.parametrize(
    ("uuid", "options", "output", "code", "advice"),
    [
        ("GPU-1a", {}, NOT_AN_INDEX.format("GPU-1a"), 1, "submit it with --gpu-indexes"),
        ("GPU-1a", {}, NOT_AN_INDEX.format("GPU-1a,GPU-2b"), 1, "submit it with --gpu-indexes"),
        ("GPU-1a", {}, NOT_AN_INDEX.format("GPU-1a"), 0, ""),
        ("GPU-1a", {}, NOT_AN_INDEX.format("ten"), 1, ""),
        ("GPU-1a", {"gpu_indexes": True}, NOT_AN_INDEX.format("GPU-1a"), 1, ""),
        ("MIG-1a", {}, NOT_AN_INDEX.format("MIG-1a"), 1, ""),
        ("GPU-1a", {"gpu_indexes": True}, IGNORED, 1, "drop its --num_gpus"),
    ],
)
def test_a_failure_gets_advice_only_where_it_would_help(world, uuid, options, output, code, advice):
    world.add_node("a", [{"uuid": uuid}])
    job = world.submit(gpus=1, **options)
    (status,) = world.attempts["a"].values()
    status.log_tail = output.encode()

    world.exit(job, code)

    detail = world.get(job).ended[0].parts[0].detail
    assert advice in detail and bool(detail) == bool(advice)


def test_deepspeeds_notice_is_no_cause_on_a_node_that_isolates_gpus(world):
    world.add_node("a", 1, isolation=["gpus"])
    job = world.submit(gpus=1)
    (status,) = world.attempts["a"].values()
    status.log_tail = IGNORED.encode()

    world.exit(job, 1)

    assert not world.get(job).ended[0].parts[0].detail
