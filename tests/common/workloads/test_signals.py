import signal

import pytest

from instance_manager.common.errors import InvalidInput
from instance_manager.common.workloads.signals import number_here, parse_signal, parse_warn_signal
from instance_manager.v1.workload_pb2 import Signal


def test_a_number_travels_as_its_name():
    for number in signal.valid_signals() - {16}:  # Only some processors have SIGSTKFLT.
        assert number_here(parse_signal(number).name) == number
    assert {parse_signal(each).name for each in ("sigusr1", " USR1", signal.SIGUSR1)} == {"USR1"}


def test_a_warning_has_a_target_a_signal_and_a_time():
    warning = parse_warn_signal("tasks:USR2@00:01:30")
    assert (warning.signal, warning.lead_seconds) == (Signal(name="USR2", to=Signal.TASKS), 90)
    assert parse_warn_signal("TERM@2m").signal.to == Signal.COMMAND


@pytest.mark.parametrize(
    "text", ["USR1", "USR1@90", "B:USR1@9s", "0@9s", "99@9s", "_IGN@9s", "@9s"]
)
def test_a_malformed_warning_is_refused(text):
    with pytest.raises(InvalidInput):
        parse_warn_signal(text)
