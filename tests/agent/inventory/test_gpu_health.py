"""A running agent on GPUs whose state changes."""

import os

import pytest

from instance_manager.common.units import GIB
from instance_manager.v1.workload_pb2 import Part
from tests.agent import stand_in
from tests.agent.harness import job, stop
from tests.support.slow import slow
from tests.support.waiting import wait_until

HOLD = "echo $$; exec sleep 60"


@pytest.fixture
def agent(start_agent, driver):
    return start_agent(fake_gpus="", variables=driver.variables, probe_seconds=0.02)


@pytest.fixture
def reading(server, driver, agent):
    """Wait until the agent has taken in the driver's present state."""

    def wait():
        for _ in range(2):  # The first reading to show the change may have begun before it.
            degrees = driver.cards[0]["temperature"] + 1
            driver.set(0, temperature=degrees)
            wait_until(lambda degrees=degrees: degrees in temperatures())

    def temperatures():
        return [gpu.temperature_celsius for beat in server.heartbeats[-1:] for gpu in beat.gpus[:1]]

    return wait


def fault_of(server, index):
    return wait_until(lambda: (fault := server.inventory.gpus[index].fault).id and fault)


def test_job_sees_its_uuid_or_its_place_in_pci_order(server, driver, reading):
    driver.set(0, bus=9)
    reading()
    show = "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"
    by_uuid = server.run(job("uuid", show, gpus=driver.uuids[:1]))
    by_index = server.run(job("index", show, gpus=driver.uuids[:1], gpu_indexes=True))
    assert by_uuid.log_tail.decode() == f"{driver.uuids[0]}\n"
    assert by_index.log_tail == b"1 PCI_BUS_ID\n"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"xids": [13, 79]}, "Xid 79"),
        ({"ecc_errors": 2}, "2 new uncorrected ECC errors"),
        ({"remap_failed": 1}, "failed to remap"),
    ],
)
def test_hardware_fault_marks_that_gpu_alone_and_once(server, driver, reading, change, reason):
    driver.set(1, **change)
    fault = fault_of(server, 1)
    reading()
    assert reason in fault.reason
    assert [gpu.fault.id for gpu in server.inventory.gpus] == ["", fault.id]


def test_readings_hiccups_and_a_programs_xid_leave_the_inventory_alone(server, driver, reading):
    driver.set(1, xids=[31, 63, 94], utilization=99, memory=stand_in.UNKNOWN_ERROR)
    reading()
    assert len(server.inventories) == 1


def test_xid_of_one_slice_marks_that_slice_alone(server, driver, agent):
    slices = [stand_in.new_slice(GIB, gpu_instance=at, compute_instance=0) for at in (7, 8, 9)]
    driver.set(1, slices=slices, xids=[(109, 8, stand_in.NO_INSTANCE)])
    wait_until(lambda: any(gpu.fault.id for gpu in server.inventory.gpus))
    assert [gpu.uuid for gpu in server.inventory.gpus if gpu.fault.id] == [slices[1]["uuid"]]


def test_shares_that_an_old_server_puts_on_an_exclusive_gpu_take_turns(server, driver, reading):
    driver.set(0, compute_mode=stand_in.EXCLUSIVE_PROCESS)
    reading()
    first, second = (job(name, HOLD, gpus=driver.uuids[:1], memory=GIB) for name in "ab")
    server.assign(first, second)
    assert "waiting for attempt a" in server.status("b").detail
    server.assign(stop("a"), second)
    server.running("b")


def test_fault_keeps_its_id_across_a_restart_and_the_next_gets_another(server, driver, agent):
    driver.set(1, remap_failed=1)
    first = fault_of(server, 1)
    server.restart(agent)
    assert server.inventory.gpus[1].fault == first
    driver.set(1, xids=[48])
    wait_until(lambda: "Xid 48" in server.inventory.gpus[1].fault.reason)
    assert server.inventory.gpus[1].fault.id != first.id


@pytest.mark.parametrize("how", ["lost", "unlisted"])
def test_lost_gpu_stays_listed_as_unavailable(server, driver, agent, how):
    if how == "lost":
        driver.set(1, all=stand_in.LOST)
    else:
        driver.set_driver(count=1)
    assert "lost" in fault_of(server, 1).reason
    assert [bool(gpu.unavailable) for gpu in server.inventory.gpus] == [False, True]
    assert server.run(job("late", "true", gpus=driver.uuids[1:])).exit.code == 126


@pytest.mark.parametrize(
    ("trouble", "error"),
    [
        (stand_in.EXIT, "code 255"),
        (stand_in.HANG, "does not answer"),
        slow(stand_in.DRIVER_NOT_LOADED, "not loaded"),
    ],
)
def test_failing_driver_stops_neither_heartbeats_nor_work(
    server, driver, start_agent, trouble, error
):
    deadline = 0.75 if trouble == stand_in.HANG else 30
    options = {"probe_seconds": 0.02, "probe_deadline_seconds": deadline}
    start_agent(fake_gpus="", variables=driver.variables, **options)
    wait_until(lambda: server.uuids)
    server.assign(job("steady", HOLD, gpus=driver.uuids))
    driver.set_driver(all=trouble)
    wait_until(lambda: any(error in each.probe_error for each in server.inventories))
    server.beats(2)
    assert server.uuids == driver.uuids and server.running("steady").ready
    driver.set_driver(all=None)
    wait_until(lambda: not server.inventory.probe_error)
    assert not any(gpu.fault.id for gpu in server.inventory.gpus)


def test_agent_that_restarts_on_a_failing_driver_keeps_its_gpus(server, driver, agent):
    driver.set_driver(all=stand_in.DRIVER_NOT_LOADED)
    server.restart(agent)
    assert server.uuids == driver.uuids and "not loaded" in server.inventory.probe_error


def test_own_processes_are_not_foreign_unless_on_a_gpu_not_claimed(server, driver, reading):
    server.assign(job("ours", "(sleep 60 & echo $!); sleep 60", gpus=driver.uuids[:1]))
    orphan = int(server.first_line("ours"))
    driver.set(0, processes={orphan: 70 * GIB})
    reading()
    assert len(server.inventories) == 1 and not server.status("ours").over_claim
    driver.set(1, processes={orphan: GIB})
    assert server.when("ours", lambda status: status.over_claim).state == Part.RUNNING
    wait_until(lambda: server.inventory.gpus[1].foreign_pids == [orphan])


def test_attempt_over_its_claim_fails_if_the_pool_says_so(server, driver, reading):
    script = "trap 'exit 0' TERM; echo $$; sleep 60 & wait"
    server.assign(job("greedy", script, gpus=driver.uuids[:1], memory=GIB, stop_over_claim=True))
    pid = int(server.first_line("greedy"))
    driver.set(0, processes={pid: GIB})
    reading()
    assert not server.status("greedy").over_claim
    driver.set(0, processes={pid: 2 * GIB})
    status = server.ended("greedy")
    assert status.over_claim and status.exit.code == 143
    assert "used 2 GiB" in status.exit.reason and "claimed 1 GiB" in status.exit.reason


def test_stopped_lease_lasts_while_its_processes_are_on_the_gpu(server, driver, reading):
    driver.set(0, processes={1: GIB})
    reading()
    server.assign(job("lease", None, gpus=driver.uuids[:1], memory=8 * GIB))
    server.running("lease")
    driver.set(0, processes={1: GIB, os.getpid(): GIB})
    server.assign(stop("lease"))
    assert server.when("lease", lambda s: s.detail).detail.endswith(f"process {os.getpid()}")
    assert server.inventory.gpus[0].foreign_pids == [1]
    driver.set(0, processes={1: GIB})
    assert server.ended("lease").exit.code == 0


def test_failing_driver_never_frees_a_lease(server, driver, agent):
    server.assign(job("lease", None, gpus=driver.uuids))
    server.running("lease")
    driver.set_driver(all=stand_in.UNKNOWN_ERROR)
    server.assign(stop("lease"))
    wait_until(lambda: server.inventory.probe_error)
    server.beats(3)
    assert server.status("lease").state == Part.RUNNING
    driver.set_driver(all=None)
    server.ended("lease")
