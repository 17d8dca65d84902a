"""Each of these bugs breaks a promise, and must be caught for that reason."""

import pytest

from gim_storage.wrapped import WrappedStorage
from instance_manager.agent.attempts import manager
from instance_manager.controller import plan_apply
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.submit import Submit, SubmitKey
from instance_manager.controller.election import FencedStorage
from instance_manager.controller.gateways import Gateways
from instance_manager.reconciler import drift, reconciler
from instance_manager.state import workload_lifecycle
from instance_manager.state.transactions import Transaction
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.workload_pb2 import Part
from tests.chaos.planting import assert_caught


def test_a_removed_booking_guard_is_caught(monkeypatch):
    bump = plan_apply.bump_guard
    monkeypatch.setattr(plan_apply, "bump_guard", lambda *given: Transaction(bump(*given).writes))

    assert_caught("booked twice", ["race"], has_election=False)


def test_a_removed_leader_fence_is_caught(monkeypatch):
    monkeypatch.setattr(FencedStorage, "extra_conditions", WrappedStorage.extra_conditions)

    assert_caught("does not lead", ["freeze"], acts=["job"])


def test_a_submit_acknowledged_before_its_commit_is_caught(monkeypatch):
    monkeypatch.setattr(Cluster, "change", lambda self, decide: decide(self.snapshots.get())[1])

    assert_caught("was acknowledged, and is not in the store", ["server_crash"])


def test_a_submit_that_ignores_its_key_is_caught(monkeypatch):
    monkeypatch.setattr(SubmitKey, "of", lambda *given: SubmitKey())

    assert_caught("submitted once, and stored as", ["lost_replies"])


def test_an_update_that_forgets_its_key_is_caught(monkeypatch):
    monkeypatch.setattr(Submit, "_give_key_to", lambda *given: Transaction())

    assert_caught("updated twice by one call", ["lost_replies"], acts=["apply"])


def test_an_agent_that_forgets_what_it_started_is_caught(monkeypatch):
    async def recover(self):
        pass

    monkeypatch.setattr(manager.AttemptManager, "recover", recover)

    assert_caught("with no claim|nothing harmed it", ["agent_crash"])


@pytest.mark.slow
def test_an_agent_that_starts_work_on_held_memory_is_caught(monkeypatch):
    monkeypatch.setattr(manager, "blocker", lambda *_: "")

    assert_caught("is used twice", ["store_failover"])


def test_an_agent_that_obeys_an_old_set_is_caught(monkeypatch):
    apply = manager.AttemptManager.apply

    async def apply_any(self, wanted):
        self._oldest_version = 0
        await apply(self, wanted)

    monkeypatch.setattr(manager.AttemptManager, "apply", apply_any)

    assert_caught("nothing harmed it", ["disorder"], acts=["job"])


def test_a_claim_released_before_its_process_has_gone_is_caught(monkeypatch):
    def stop_and_release(replica, cause):
        replica.stop_cause = cause
        for part in replica.parts:
            part.state = Part.ENDED

    for module in (workload_lifecycle, plan_apply):
        monkeypatch.setattr(module, "stop", stop_and_release)

    assert_caught("with no claim", ["partition"])


@pytest.mark.slow
def test_a_reconciler_that_writes_off_a_machine_on_its_own_word_is_caught(monkeypatch):
    def may_write_off(view):
        return view.instance.status == Instance.TERMINATING and not view.instance.shutting_down

    monkeypatch.setattr(reconciler, "may_write_off", may_write_off)

    assert_caught("could come back", ["reclaim", "throttling"])


def test_a_reconciler_that_overlooks_stray_machines_is_caught(monkeypatch):
    monkeypatch.setattr(drift.DriftDetector, "record_orphans", lambda *_: None)

    assert_caught("is leaked", ["store_failover"])


def test_a_drain_that_overlooks_the_gateway_is_caught(monkeypatch):
    monkeypatch.setattr(Gateways, "is_any_live", lambda self: False)

    assert_caught("with a request in flight", acts=["apply", "withdraw"], has_gateway=True)
