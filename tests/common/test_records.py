from pathlib import Path

import pytest

from instance_manager import InvalidInput
from instance_manager.client.request.fields import WorkloadRequest, read_request
from instance_manager.common.yaml_files import records

VALUES = [0, 1, -1, 1.0, 1.5, True, "x", "3", "yes", "1h", "4G", "Service", b"x", Path("p")]
VALUES += [[], ["a"], ("a", 1), {"a"}, {}, {"a": "b"}, {"a": 1}, {"max": 2, "target": 1}]
# These are messages, which only their parsers can make.
MESSAGES = {"mount", "readiness", "warn_signal"}


def outcomes():
    for key in sorted(set(WorkloadRequest._fields) - MESSAGES):
        for value in VALUES:
            try:
                yield repr(read_request({key: value}))
            except InvalidInput as error:
                yield str(error)


def test_values_that_skip_pydantic_come_out_as_it_would_give_them(monkeypatch):
    quick = list(outcomes())
    monkeypatch.setattr(records, "_without_conversion", lambda kind, value: None)

    assert quick == list(outcomes())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"retries": "-1"}, "retries: input should be greater than or equal to 0"),
        ({"nodes": 0}, "nodes: input should be greater than or equal to 1"),
        ({"priority": 2**31}, "priority: input should be less than 2147483648"),
        ({"node": []}, "node: value should have at least 1 item"),
        ({"labels": {"a": 1}}, "labels.a: input should be a valid string"),
        ({"autoscale": {"target": 1}}, "autoscale.max: is missing; add it"),
        ({"autoscale": {"max": 1, "target": "nan"}}, "autoscale.target: input should be a finite"),
        ({"autoscale": {"mx": 1}}, "autoscale: unknown key 'mx'; did you mean 'max'?"),
    ],
)
def test_a_refusal_names_the_key_and_the_rule(content, message):
    with pytest.raises(InvalidInput) as refused:
        read_request(content)

    assert str(refused.value).startswith(message)
