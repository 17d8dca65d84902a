from instance_manager.scheduler.queue import shapes
from instance_manager.v1.workload_pb2 import WorkloadSpec


def test_the_fields_that_a_shape_is_read_without_make_no_difference_to_it():
    own = {
        "command": ["train"],
        "name": "first",
        "dependencies": [{"workload": "1"}],
        "array": [1, 2],
        "labels": {"team": "a"},
    }
    plain = WorkloadSpec(nodes=1, resources={"gpus": 1})
    spec = WorkloadSpec(nodes=1, resources={"gpus": 1}, **own)

    assert own.keys() == set(shapes._LEFT_OUT)
    assert shapes.shape_of(spec, False) is shapes.shape_of(plain, False)
    assert shapes.shape_of(spec, False) == shapes._shape(spec.SerializeToString(), False)
