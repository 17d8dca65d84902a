import pytest

from instance_manager import AlreadyExists, InvalidInput
from instance_manager.controller.commands.auth import Caller
from tests.support.races import before_next_commit
from tests.support.world import submission

ADA, BOB = Caller("ada", is_admin=False), Caller("bob", is_admin=False)


def apply(world, caller, **models):
    """One file, with a service of each name."""
    services = [submission(kind="service", name=n, port=True, serves=m) for n, m in models.items()]
    return world.loop.workloads.submit(services, caller, True)


def test_a_model_cannot_be_taken_by_a_new_service_or_by_an_update(world):
    (first,) = apply(world, ADA, a=["llama"])
    apply(world, BOB, b=["other"])

    for caller, name in ((BOB, "b"), (BOB, "new"), (ADA, "new")):
        with pytest.raises(AlreadyExists, match=f"service {first.id} serves the model 'llama'"):
            apply(world, caller, **{name: ["other2", "llama"]})
    assert apply(world, ADA, c=["other2"])


@pytest.mark.parametrize("is_update", [False, True])
def test_the_loser_of_a_race_for_a_model_is_refused(world, is_update):
    if is_update:
        apply(world, BOB, b=[])
    before_next_commit(world.storage, lambda: apply(world, ADA, a=["llama"]))

    with pytest.raises(AlreadyExists):
        apply(world, BOB, b=["llama"])


def test_a_model_is_free_once_its_service_ends_or_drops_it(world):
    world.add_node("n")
    (service,) = apply(world, ADA, a=["llama", "qwen"])
    world.settle()
    world.obeys_stop = False

    apply(world, ADA, a=["llama"])
    apply(world, BOB, b=["qwen"])
    world.cancel(service.id)
    apply(world, BOB, c=["llama"])

    # The old service's last process ends only now, and takes nothing with it.
    world.obeys_stop = True
    world.advance(3)
    assert not world.get(service.id).replicas
    with pytest.raises(AlreadyExists):
        apply(world, ADA, a=["llama"])


def test_one_file_can_swap_models_and_cannot_share_one(world):
    a, b = apply(world, ADA, a=["x"], b=["y"])

    apply(world, ADA, a=["y"], b=["x"])
    for model, holder in (("y", a), ("x", b)):
        with pytest.raises(AlreadyExists, match=f"service {holder.id} "):
            apply(world, BOB, c=[model])
    with pytest.raises(AlreadyExists, match="two services"):
        apply(world, ADA, a=["y"], c=["y"])


def test_changing_the_keys_for_gateways_restarts_no_replica(world):
    world.add_node("n")
    service = world.serve(port=True, callers="bob")
    before = world.attempts_of(service)

    autoscale = {"min": 1, "max": 4, "target": 2.5, "idle_after": "5m"}
    world.serve(port=True, serves="a, b", public=True, drain_timeout="2m", autoscale=autoscale)

    spec = world.get(service).spec
    assert (spec.serves, spec.callers, spec.public) == (["a", "b"], [], True)
    assert (spec.drain_seconds, spec.autoscale.idle_after_seconds) == (120, 300)
    assert (world.get(service).revision, world.attempts_of(service)) == (0, before)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kind": "job", "serves": ["m"]}, "a service with a port"),
        ({"port": False, "drain_timeout": 0}, "a service with a port"),
        ({"serves": ["ll\N{CYRILLIC SMALL LETTER A}ma"]}, "ASCII"),
        ({"callers": ["*"]}, "public: true"),
        ({"callers": ["bob"], "public": True}, "anyone may call"),
        ({"autoscale": {"min": 3, "max": 2, "target": 1}}, "no lower than"),
        ({"autoscale": {"min": 0, "max": 0, "target": 1}}, "1 or more"),
        ({"autoscale": {"max": 2, "target": 1e-9}}, "`target`"),
        ({"autoscale": {"max": 2}}, "autoscale.target: is missing"),
        ({"autoscale": {"max": 2, "target": 1}, "min_replicas": 3}, "min_replicas"),
        ({"autoscale": {"max": 2000, "target": 1}, "nodes": 2}, "replicas times nodes"),
    ],
)
def test_keys_for_gateways_that_make_no_sense_are_refused(world, options, words):
    with pytest.raises(InvalidInput, match=words):
        world.queue(**{"kind": "service", "name": "web", "port": True, **options})
