"""A heavy call costs only its caller."""

import asyncio
import contextlib
import functools
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from gim_storage import InMemoryStorage
from gim_storage.wrapped import WrappedStorage
from instance_manager import Client, Server, Workload
from instance_manager.client.request import submission_of
from instance_manager.common.cancellation import CANCELLED
from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import load_credentials
from instance_manager.controller.commands import submit
from instance_manager.server.files.trees import Trees
from instance_manager.server.lanes import THREADS, Lanes, Traffic, in_lane
from instance_manager.v1.queue_service_pb2 import ExplainRequest
from instance_manager.v1.queue_service_pb2_grpc import QueueServiceStub
from instance_manager.v1.workload_pb2 import WorkloadSpec
from instance_manager.v1.workload_service_pb2 import LeaseRequest, Submission
from instance_manager.v1.workload_service_pb2_grpc import WorkloadServiceStub
from tests.support.agents import HandAgent
from tests.support.waiting import wait_until
from tests.support.world import ADMIN, World, submission

USERS = THREADS[Traffic.USERS]


class CountingStorage(WrappedStorage):
    keys_read = 0

    def _read(self, wanted):
        self.keys_read += sum(len(keys or ()) for keys in wanted.values())
        return super()._read(wanted)


@pytest.mark.parametrize("call", ["preview", "submit"])
def test_many_jobs_after_one_finished_array_read_the_store_a_linear_number_of_times(call):
    world, size = World(CountingStorage(InMemoryStorage())), 100
    world.cancel(world.queue(name="done", array=f"1-{size}"))
    world.storage.keys_read = 0

    getattr(world.loop.workloads, call)([submission(after_any="done")] * size, ADMIN)
    world.settle()

    assert 0 < world.storage.keys_read < 2 * size
    assert not any(one.value.awaits_dependencies for one in world.snapshot.workloads.values())


class Stuck:
    """A real server, on which checking a spec that is named `stuck` blocks its thread."""

    def __init__(self, stack, folder, monkeypatch):
        def checked_spec(spec):
            if spec.name == "stuck":
                self.calls.append(CANCELLED.get())
                self.freed.wait(60)
            return real(spec)

        real, self.calls, self.freed, self._folder = (
            submit.checked_spec,
            [],
            threading.Event(),
            folder,
        )
        monkeypatch.setattr(submit, "checked_spec", checked_spec)
        self.server = stack.enter_context(Server(folder / "server"))
        self.admin = stack.enter_context(Client(self.server.admin_credentials))
        address = load_credentials(self.server.admin_credentials).addresses[0]
        self.channel = stack.enter_context(grpc.insecure_channel(address))
        stack.callback(self.freed.set)

    def token(self, name, role="user"):
        (file := self._folder / name).write_text(self.admin.create_token(name, role=role))
        return file

    def dry_run(self, token, jobs=1):
        job = submission_of({"command": ["work"], "name": "stuck", "inherit_env": False})
        request = ExplainRequest(dry_run=job, earlier=[job] * (jobs - 1))
        metadata = call_metadata(load_credentials(token))
        return QueueServiceStub(self.channel).Explain.future(request, metadata=metadata)


@pytest.fixture
def stuck(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Stuck(stack, tmp_path, monkeypatch)


def test_work_stops_when_its_caller_hangs_up(stuck):
    call = stuck.dry_run(stuck.token("viewer", "viewer"), jobs=50)
    wait_until(lambda: stuck.calls)

    call.cancel()
    assert stuck.calls[0].wait(30)
    stuck.freed.set()

    wait_until(lambda: not is_running(submit.checked))
    assert len(stuck.calls) == 1


def is_running(function):
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is function.__code__ for stack in stacks for frame, _ in stack)


def test_users_who_fill_their_threads_hold_up_no_admin_agent_or_renewal(stuck):
    tokens = [stuck.token(f"user{n}") for n in range(USERS.in_all // USERS.for_one_name)]
    with HandAgent(stuck.server.agent_credentials, "a"), Client(tokens[0]) as holder:
        spec = WorkloadSpec(kind=WorkloadSpec.LEASE, lease_seconds=60, resources={"gpus": 1})
        (lease,) = holder._submit([Submission(spec=spec)], False)
        calls = [stuck.dry_run(tokens[0]) for _ in range(USERS.in_all)]
        wait_until(lambda: len(stuck.calls) >= USERS.for_one_name)
        with Client(tokens[1]) as other:
            job = other.submit(["work"], hold=True)
        assert len(stuck.calls) == USERS.for_one_name
        calls += [stuck.dry_run(token) for token in tokens[1:] * USERS.for_one_name]
        wait_until(lambda: len(stuck.calls) == USERS.in_all)

        assert stuck.admin.cancel(job).state == Workload.CANCELLED
        renewed = WorkloadServiceStub(stuck.channel).RenewLease(
            LeaseRequest(workload=lease.id),
            metadata=call_metadata(load_credentials(tokens[0])),
            timeout=30,
        )
        assert renewed.id == lease.id
        with HandAgent(stuck.server.agent_credentials, "b"):
            wait_until(lambda: len(stuck.admin.nodes()) == 2)
        assert not any(call.done() for call in calls)

        stuck.freed.set()
        assert all(call.result(30).workload.spec.name == "stuck" for call in calls)


@pytest.mark.parametrize("call", ["submit", "resubmit"])
def test_a_file_store_that_hangs_holds_up_none_of_a_users_plain_jobs(stuck, monkeypatch, call):
    def hang(trees, owner):
        stuck.calls.append(owner)
        stuck.freed.wait(60)

    with Client(stuck.token("ada")) as ada, ThreadPoolExecutor() as pool:
        keeping = functools.partial(ada.submit, ["work"], keep="out", hold=True)
        plain, kept = ada.cancel(ada.submit(["work"], hold=True)), ada.cancel(keeping())
        monkeypatch.setattr(Trees, "check_can_keep", hang)
        hanging = keeping if call == "submit" else functools.partial(ada.resubmit, kept)
        calls = [pool.submit(hanging) for _ in range(USERS.for_one_name)]
        wait_until(lambda: len(stuck.calls) == len(calls))

        ada.submit(["work"], hold=True)
        ada.resubmit(plain)
        assert not any(one.done() for one in calls)

        stuck.freed.set()
        assert all(one.result(30).spec.keep for one in calls)


def test_hanging_up_wins_no_more_threads_and_drops_work_that_has_not_begun():
    def work(name):
        began.append(name)
        freed.wait(30)

    async def call(name):
        task = asyncio.create_task(in_lane(work, name))
        await asyncio.sleep(0)
        return task

    async def main():
        with Lanes().use(Traffic.USERS, "ada"):
            for name in ["running"] * USERS.for_one_name + ["dropped"]:
                (await call(name)).cancel()
                await asyncio.sleep(0)
            last = await call("last")
            freed.set()
            await last

    began, freed = [], threading.Event()
    asyncio.run(main())

    assert sorted(began) == ["last"] + ["running"] * USERS.for_one_name
