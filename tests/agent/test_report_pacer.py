import math

from instance_manager.agent.report_pacer import HOLD_SECONDS, ReportPacer
from instance_manager.v1.agent_pb2 import AttemptStatus, Report
from instance_manager.v1.workload_pb2 import Part


def report(**states):
    return Report(attempts=[AttemptStatus(attempt_id=k, state=v) for k, v in states.items()])


def test_a_quiet_node_reports_each_change_at_once_and_only_once():
    pacer = ReportPacer()

    assert pacer.should_send(report(), 0)
    assert pacer.should_send(report(a=Part.ASSIGNED), 0)
    assert pacer.should_send(report(a=Part.RUNNING), 0)
    assert not pacer.should_send(report(a=Part.RUNNING), 60)
    assert pacer.due == math.inf


def test_an_end_never_waits():
    pacer = ReportPacer()

    assert pacer.should_send(report(a=Part.ENDED), 0)
    assert not pacer.should_send(report(b=Part.RUNNING), 0)
    assert pacer.should_send(report(b=Part.ENDED), 0)
    assert pacer.due == math.inf


def test_other_news_waits_only_for_a_moment_after_an_end():
    pacer = ReportPacer()
    pacer.should_send(report(a=Part.ENDED), 0)

    assert not pacer.should_send(report(a=Part.ENDED, b=Part.ASSIGNED), 0)
    assert not pacer.should_send(report(a=Part.ENDED, b=Part.RUNNING), HOLD_SECONDS / 2)
    assert pacer.due == HOLD_SECONDS
    assert pacer.should_send(report(a=Part.ENDED, b=Part.RUNNING), pacer.due)
    assert pacer.should_send(report(b=Part.RUNNING), HOLD_SECONDS)
