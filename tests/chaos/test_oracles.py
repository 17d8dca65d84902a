"""Each check beyond the three promises must catch a planted bug, and for the right reason."""

import asyncio
import math

import pytest

from instance_manager.agent.attempts import manager, runner
from instance_manager.agent.node_health import NodeHealth
from instance_manager.common.amounts import Amounts
from instance_manager.common.clock import SteadyClock
from instance_manager.controller import dependencies, housekeeping, loop
from instance_manager.controller.agents import assignments, registration
from instance_manager.controller.commands.feasibility import SubmitFeasibility
from instance_manager.controller.lease_expiry import LeaseExpiry
from instance_manager.scheduler.cycle.backfill import Backfill
from instance_manager.scheduler.queue.usage import CycleUsage
from instance_manager.scheduler.resources import node
from instance_manager.state import history, purge, workload_lifecycle
from instance_manager.state.transactions import commit_transactions
from instance_manager.v1.workload_pb2 import Replica
from tests.chaos.planting import assert_caught

pytestmark = pytest.mark.slow


@pytest.fixture
def unsteady_clock(monkeypatch):
    monkeypatch.setattr(SteadyClock, "_has_lasted", lambda *_: True)


def test_an_ignored_renewal_is_caught(monkeypatch):
    monkeypatch.setattr(LeaseExpiry, "renew", lambda *_: None)

    assert_caught("expired though its holder renewed it", acts=["lease"])


def test_a_lease_that_never_expires_is_caught(monkeypatch, little_patience):
    monkeypatch.setattr(LeaseExpiry, "expiries", lambda *_: [])

    assert_caught(r"never came to rest: lease\d+ is RUNNING", acts=["lease"])


def test_an_ignored_quota_is_caught(monkeypatch):
    monkeypatch.setattr(CycleUsage, "allowance", lambda *_: math.inf)

    assert_caught("over its quota", acts=["job"], has_quotas=True)


def test_an_ignored_reservation_is_caught(monkeypatch):
    monkeypatch.setattr(Backfill, "_user_reserved_against", lambda *_: [])

    assert_caught("reserves for another", acts=["reserve", "job"])


def test_an_ignored_dependency_is_caught(monkeypatch):
    monkeypatch.setattr(dependencies._Watch, "is_settled", True)

    assert_caught("was placed after", acts=["job"])


def test_an_accepted_job_that_fits_nowhere_is_caught(monkeypatch):
    monkeypatch.setattr(SubmitFeasibility, "check", lambda *_: None)

    assert_caught("no node or pool could hold it", acts=["impossible_job"])


def test_a_gpu_fault_that_is_not_stored_is_caught(monkeypatch):
    monkeypatch.setattr(registration, "_quarantine_faults", lambda *_: None)

    assert_caught("was not quarantined", ["gpu_fault"])


def test_a_quarantine_that_ends_when_the_agent_restarts_is_caught(monkeypatch):
    quarantine_faults = registration._quarantine_faults

    def follow_the_agent(node, now):
        node.quarantines.clear()
        quarantine_faults(node, now)

    monkeypatch.setattr(registration, "_quarantine_faults", follow_the_agent)

    assert_caught("no operator had cleared it", ["gpu_fault", "agent_crash"])


def test_an_ignored_quarantine_is_caught(monkeypatch):
    monkeypatch.setattr(node, "gpu_trouble", lambda *_: "")

    assert_caught("which is quarantined", ["gpu_fault"])


def test_a_full_disk_that_costs_a_retry_is_caught(monkeypatch):
    start_failure = runner.start_failure
    monkeypatch.setattr(
        runner, "start_failure", lambda *given: start_failure(*given)._replace(node_fault=False)
    )

    assert_caught("charged a retry though nothing harmed it", ["full_disk"], acts=["job"])


def test_a_node_that_stays_open_with_a_full_disk_is_caught(monkeypatch):
    monkeypatch.setattr(NodeHealth, "close", lambda *_: "")

    assert_caught("stays open with a full disk", ["full_disk"], acts=["reserve"])


def test_a_node_that_never_reopens_is_caught(monkeypatch, little_patience):
    monkeypatch.setattr(NodeHealth, "_until_well", lambda self: asyncio.sleep(math.inf))

    assert_caught("is still closed", ["full_disk"], acts=["reserve"])


def test_a_placement_on_a_node_that_closed_itself_is_caught(monkeypatch):
    monkeypatch.setattr(node, "is_open", lambda node: not node.cordoned)

    assert_caught("which is closed", ["full_disk"], acts=["job"])


@pytest.mark.parametrize("cause", ["a forced cancel", "max_grace"])
def test_a_grace_period_that_is_not_cut_short_is_caught(monkeypatch, cause):
    monkeypatch.setattr(assignments, "_add_stop", lambda *_: None)

    assert_caught(f"outlived {cause}", acts=["stubborn_job"])


def test_a_rerun_of_a_job_that_had_exited_0_is_caught(monkeypatch):
    monkeypatch.setattr(workload_lifecycle, "_finished_before_its_stop", lambda *_: False)

    assert_caught("had exited 0 by itself", ["late_stop"], acts=["job"])


def test_an_exit_0_on_sigterm_that_counts_as_success_is_caught(monkeypatch):
    def has_exited_0(workload, replica, exits):
        return replica.stop_cause == Replica.EVICTED and not any(exit.code for exit in exits)

    monkeypatch.setattr(workload_lifecycle, "_finished_before_its_stop", has_exited_0)

    assert_caught("no process of it did", ["late_stop"], acts=["job", "drain_any"])


def test_a_server_that_believes_a_jump_at_once_is_caught(unsteady_clock):
    assert_caught("from a wrong clock", ["clock_jump"], acts=["job"])


def test_a_jump_that_ends_a_reservation_is_caught(monkeypatch, unsteady_clock):
    monkeypatch.setattr(housekeeping.Housekeeping, "_believes", lambda *_: True)

    assert_caught("deleted before its end", ["clock_jump"], acts=["reserve"])


def test_a_jump_that_deletes_history_is_caught(monkeypatch, unsteady_clock):
    monkeypatch.setattr(housekeeping.Housekeeping, "_believes", lambda *_: True)
    monkeypatch.setattr(housekeeping, "_PURGE_SECONDS", 1)

    assert_caught("purged before `keep_finished`", ["clock_jump"], acts=["job"])


def test_a_jump_that_hides_history_is_caught(monkeypatch, unsteady_clock):
    monkeypatch.setattr(history, "written_hours", lambda storage: {})

    assert_caught("hidden from the history", ["clock_jump"], acts=["job"])


def test_an_early_purge_is_caught(monkeypatch):
    def purge_early(storage, now, keep, keep_failures):
        return purge.purge_finished(storage, now, keep / 10, keep_failures)

    monkeypatch.setattr(housekeeping, "purge_finished", purge_early)

    assert_caught("purged before `keep_finished`", acts=["job"], has_purges=True)


def test_a_purge_that_leaves_something_behind_is_caught(monkeypatch, little_patience):
    monkeypatch.setattr(purge, "log_tail_key", lambda *_: "another key")

    assert_caught("log_tails still holds", acts=["job"], has_purges=True)


def test_a_purge_of_a_live_arrays_failed_member_is_caught(monkeypatch):
    def purge_hour(storage, hour, ids, cutoff, keep_failures):
        for _, workload in history.read_finished(storage, ids):
            if workload and workload.finished_at <= cutoff:
                yield purge._purge_workload(storage, workload)

    monkeypatch.setattr(purge, "_purge_hour", purge_hour)

    assert_caught("counts as succeeded", acts=["uneven_array", "withdraw"], has_purges=True)


def test_an_error_that_is_quietly_set_aside_is_caught(monkeypatch):
    monkeypatch.setattr(loop, "settle_charges", lambda *_: 1 / 0)

    assert_caught("set aside after an error in charging usage")


def test_a_job_that_does_not_wait_for_its_kept_files_is_caught(monkeypatch):
    monkeypatch.setattr(workload_lifecycle, "is_storing", lambda workload: False)

    assert_caught("succeeded without its kept files", acts=["job"])


def test_a_refused_record_that_ends_the_pass_is_caught(monkeypatch):
    monkeypatch.setattr(loop, "commit_transactions", lambda *given: commit_transactions(*given[:3]))

    assert_caught("ended a whole pass", ["refused_record"])


def test_a_scheduler_that_does_not_add_up_named_claims_is_caught(monkeypatch):
    total = node.total
    monkeypatch.setattr(node, "total", lambda amounts: Amounts(*total(amounts)[:2]))

    assert_caught("fpga is overbooked", acts=["fpga_jobs"])


def test_an_agent_that_starts_more_than_it_now_declares_is_caught(monkeypatch):
    monkeypatch.setattr(manager.AttemptManager, "_short_of", lambda *_: "")

    assert_caught("fpga is overused", ["fewer_fpgas"], acts=["fpga_jobs"])
