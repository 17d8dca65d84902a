"""Planted bugs for the checks of uploads, parts, autoscaling, idle GPUs and usage."""

import pytest

from instance_manager.agent.attempts import manager
from instance_manager.agent.attempts.prepare import Preparations
from instance_manager.agent.attempts.runner import AttemptRunner
from instance_manager.agent.supervision.warning_timer import WarningTimer
from instance_manager.controller import dependencies, singletons
from instance_manager.controller.agents import assignments, delivery
from instance_manager.controller.autoscaling import stage
from instance_manager.controller.autoscaling.rule import NewCount
from instance_manager.controller.gateways import Gateways
from instance_manager.controller.readings import idle
from instance_manager.reconciler import plan_builder
from instance_manager.scheduler.resources import request
from instance_manager.state import usage, workload_lifecycle
from instance_manager.state.ledger import compaction
from tests.chaos.planting import assert_caught

pytestmark = pytest.mark.slow

_CHAT = {"acts": ["autoscaled_service"]}


def test_a_start_before_the_upload_has_come_is_caught(monkeypatch):
    advance = Preparations.advance
    monkeypatch.setattr(Preparations, "advance", lambda *given: advance(*given) and False)

    assert_caught("starts without its upload", acts=["job"])


def test_a_fetch_that_outlasts_a_cancel_is_caught(monkeypatch):
    monkeypatch.setattr(Preparations, "keep_only", lambda *_: None)

    assert_caught("goes on fetching", acts=["job", "withdraw"])


def test_a_retry_with_a_missing_upload_is_caught(monkeypatch):
    monkeypatch.setattr(manager, "PermanentFailure", ZeroDivisionError)

    assert_caught("though its upload is missing", acts=["job"])


def test_a_lead_that_starts_while_others_fetch_is_caught(monkeypatch):
    monkeypatch.setattr(assignments, "_pulls", lambda *_: False)

    assert_caught("before the others have fetched", acts=["gang"])


def test_a_lead_that_starts_before_the_parts_that_it_needs_is_caught(monkeypatch):
    def as_in_a_gang(replica, rank):
        return assignments._action(replica, replica.parts[rank], None)

    monkeypatch.setattr(assignments, "_lead_only_action", as_in_a_gang)

    assert_caught("starts before its other parts", acts=["lead_only_job"])


def test_a_job_that_fails_because_its_lead_has_finished_is_caught(monkeypatch):
    monkeypatch.setattr(workload_lifecycle, "has_lead_ended", lambda *_: False)

    assert_caught("nothing harmed it", acts=["lead_only_job"])


def test_a_second_run_of_a_lead_that_has_succeeded_is_caught(monkeypatch):
    monkeypatch.setattr(workload_lifecycle, "has_lead_succeeded", lambda *_: False)

    assert_caught("had exited 0 by itself", ["partition", "machine_loss"], acts=["lead_only_job"])


def test_a_singleton_that_does_not_wait_is_caught(monkeypatch):
    monkeypatch.setattr(singletons, "_name_if_unfinished", lambda workload: None)

    assert_caught("the singleton .* was placed before", acts=["singletons"])


def test_a_fallback_that_runs_after_a_success_is_caught(monkeypatch):
    watch = dependencies._Watch
    monkeypatch.setattr(dependencies, "_Watch", lambda *given: watch(*given[:2], ""))

    assert_caught("was placed though .* succeeded", acts=["job_and_fallback"])


@pytest.mark.parametrize("position", [6, 7], ids=["names", "exclusions"])
def test_ignored_node_names_are_caught(monkeypatch, position):
    make = request._request
    monkeypatch.setattr(
        request, "_request", lambda *given: make(*given[:position], (), *given[position + 1 :])
    )

    assert_caught("which it does not allow", acts=["pinned_job"])


def test_a_time_limit_that_is_not_passed_on_is_caught(monkeypatch):
    monkeypatch.setattr(AttemptRunner, "change_limits", lambda *_: None)

    assert_caught("has a limit of", acts=["timed_job"])


def test_a_part_that_never_hears_of_its_leads_start_is_caught(monkeypatch):
    monkeypatch.setattr(delivery, "awaits_lead_timer", lambda assignment: False)

    assert_caught("was not told that .* its lead started", acts=["timed_job"])


def test_a_warning_that_ignores_the_lead_is_caught(monkeypatch):
    monkeypatch.setattr(AttemptRunner, "follow_lead", lambda *_: None)

    assert_caught("does not time its warning by its lead", acts=["timed_job"])


def test_a_warning_that_any_change_of_the_limit_repeats_is_caught(monkeypatch):
    def change_limit(timer, seconds):
        timer._is_sent, timer._limit = False, seconds or float("inf")

    monkeypatch.setattr(WarningTimer, "_change_limit", change_limit)

    assert_caught("warned twice", acts=["timed_job"])


def test_a_count_that_moves_with_no_gateway_is_caught(monkeypatch):
    monkeypatch.setattr(Gateways, "is_reporting", lambda self: True)

    assert_caught("with no gateway reporting", has_election=False, **_CHAT)


def test_a_fall_while_a_gateway_is_silent_is_caught(monkeypatch):
    monkeypatch.setattr(Gateways, "silent_count", lambda self: 0)
    monkeypatch.setattr(Gateways, "is_reporting", lambda self: bool(self._live))

    assert_caught("though it had requests", ["gateway_change", "lagging_listings"], **_CHAT)


def test_a_new_leader_that_takes_the_past_for_quiet_is_caught(monkeypatch):
    history = stage.History
    monkeypatch.setattr(stage, "History", lambda known_since: history(0))

    assert_caught("too new to know", ["server_stop"], **_CHAT)


def test_a_count_beyond_the_load_is_caught(monkeypatch):
    monkeypatch.setattr(stage, "decide", lambda spec, *_: NewCount(spec.autoscale.max, ""))

    assert_caught(r"was scaled to 2 for \d requests", **_CHAT)


def test_a_request_that_wakes_no_service_is_caught(monkeypatch, little_patience):
    decide = stage.decide
    monkeypatch.setattr(stage, "decide", lambda spec, *more: spec.replicas and decide(spec, *more))

    assert_caught("has a count of 0 for [1-9] requests", **_CHAT)


def test_a_flag_on_work_that_is_partly_busy_is_caught(monkeypatch):
    state = idle.next_idle_state
    monkeypatch.setattr(
        idle, "next_idle_state", lambda was, parts, *more: state(was, parts[:1], *more)
    )

    assert_caught("though it is not idle", acts=["idle_job"])


def test_a_flagged_service_is_caught(monkeypatch):
    monkeypatch.setattr(idle, "is_service", lambda workload: False)

    assert_caught("the service .* was flagged", acts=["idle_job", "apply"])


def test_a_blip_that_repeats_the_event_is_caught(monkeypatch):
    monkeypatch.setattr(idle, "BUSY_READINGS", 1)

    assert_caught("2 events for 1 idle spells", acts=["idle_job"])


def test_a_flag_that_never_comes_is_caught(monkeypatch, little_patience):
    monkeypatch.setattr(idle.IdleFlags, "transactions", lambda *_: [])

    assert_caught(r"never came to rest: job\d+ is RUNNING", acts=["idle_job"])


def test_an_attempt_that_is_not_charged_is_caught(monkeypatch):
    charge_for = workload_lifecycle.charge_for
    monkeypatch.setattr(
        workload_lifecycle,
        "charge_for",
        lambda job, attempt, now: charge_for(job, attempt, now - 5),
    )

    assert_caught("was not charged until its end", acts=["job"])


def test_a_charge_that_misses_the_ledger_is_caught(monkeypatch):
    monkeypatch.setattr(usage, "post", lambda *_: [])

    assert_caught("GPU-seconds in the report", acts=["job"])


def test_a_merge_that_counts_a_page_twice_is_caught(monkeypatch):
    new_pages = compaction._new_pages
    monkeypatch.setattr(
        compaction, "_new_pages", lambda spans, *more: new_pages([*spans, spans[0]], *more)
    )

    assert_caught("seconds in the report", acts=["job"])


def test_a_deleted_machine_that_leaves_the_report_is_caught(monkeypatch):
    monkeypatch.setattr(plan_builder, "machine_spans", lambda *_: [])

    assert_caught("machine-seconds in the report", acts=["job"], has_purges=True)
