import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest

from instance_manager import Workload
from instance_manager.common.units import GIB
from tests.agent.stand_in import EXCLUSIVE_PROCESS, StandIn
from tests.support.processes import assert_one_line_error, until_exists
from tests.support.waiting import wait_until

WEB = {
    "kind": "service",
    "name": "web",
    "gpus": 1,
    "readiness": "/",
    "command": ["sh", "-c", f'exec {sys.executable} -m http.server -b 127.0.0.1 "$PORT"'],
}


@pytest.fixture
def driver(site):
    stand_in = StandIn(site.folder, cards=2)
    site.env |= stand_in.variables
    return stand_in


def up_on_the_driver(site, *flags):
    return site.server("--name", "a", "--probe-every", "0.05s", *flags, command="up")


def submit(client, command, **options):
    return client.submit(command, inherit_env=False, **options)


def test_gpus_shows_readings_foreign_processes_and_unknowns(site, driver):
    driver.set(0, processes={os.getpid(): 10 * GIB}, temperature=None)
    (site.folder / "gim.yaml").write_text("not_ready_after: 4s\n")
    up_on_the_driver(site, "--config", "gim.yaml")

    assert site.out("run", "--gpus", "1", "printenv", "CUDA_VISIBLE_DEVICES").split() == [
        driver.uuids[1]
    ]
    wait_until(lambda: site.client().nodes()[0].usage)
    first, second = json.loads(site.out("gpus", "--json"))
    assert (first["temperature_celsius"], second["temperature_celsius"]) == (None, 30)
    assert f"used outside gim (pid {os.getpid()}, 10 GiB)" in site.out("gpus")


def test_a_hardware_fault_moves_the_service_and_an_operator_clears_it(site, driver):
    up_on_the_driver(site, "--ignore-xid", "109,119", "--quarantine-xid", "63")
    client = site.client()
    service = submit(client, ["sleep", "60"], kind="service", name="web", gpus=1)
    client.wait(service, until="running")

    driver.set(1, xids=[109])
    driver.set(0, xids=[63])

    def gpus():
        return [r.parts[0].claim.gpus[0].uuid for r in client.show(service).replicas]

    wait_until(lambda: gpus() == [driver.uuids[1]])
    waiting = submit(client, ["true"], gpus=1)
    assert site.out("gpus").count("quarantined") == 1
    wait_until(lambda: not driver.is_open(0) and driver.is_open(1))
    site.out("clear-gpu", driver.uuids[0])
    assert client.wait(waiting).state == Workload.SUCCEEDED
    driver.set(0, compute_mode=EXCLUSIVE_PROCESS)
    wait_until(lambda: client.nodes()[0].node.inventory.gpus[0].exclusive)
    assert "free; exclusive-process mode" in site.out("gpus")


@pytest.mark.parametrize(
    ("flags", "error"),
    [("--ignore-xid 63,x", "'x' is not an Xid"), ("--ignore-xid 8 --quarantine-xid 8", "choose")],
)
def test_a_bad_list_of_xids_is_refused(site, flags, error):
    assert_one_line_error(site.gim("agent", *flags.split()), error)


@pytest.mark.slow
def test_a_strict_pool_stops_a_job_that_uses_more_than_it_claimed(site, driver):
    (site.folder / "gim.yaml").write_text("pools: [{name: default, stop_over_claim: true}]\n")
    up_on_the_driver(site, "--config", "gim.yaml")
    client = site.client()
    job = submit(client, until_exists(site.folder / "never"), gpu_memory="1G")

    driver.set(0, processes={int(next(client.logs(job, follow=True))): 5 * GIB})

    finished = client.wait(job)
    assert (finished.state, "claimed" in finished.reason) == (Workload.FAILED, True)


@pytest.mark.slow
def test_doctor_checks_each_gpu_and_the_connection(site, driver):
    server = site.server()

    report = site.out("doctor", "--data-dir", site.data)
    assert all(uuid in report for uuid in driver.uuids)
    assert site.client().nodes() == []

    server.crash()
    failed = site.gim("doctor", "--data-dir", site.data)
    assert (failed.returncode, "FAILED" in failed.stdout) == (1, True)


@pytest.mark.slow
def test_a_drain_moves_a_service_with_an_endpoint_that_answers_throughout(site):
    site.up()
    client = site.client()
    (before,) = client.wait(client.submit(**WEB), until="running").endpoints
    assert (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{before}").code
        == 200
    )
    assert before in site.out("show", "web")
    site.agent("b")

    drain = site.start("drain", "a", "--wait")
    while drain.poll() is None:
        assert client.show("web").endpoints

    moved = client.show("web")
    assert (drain.returncode, [r.parts[0].node for r in moved.replicas]) == (0, ["b"])
    assert "ready,draining" in site.out("nodes")
    site.out("remove-node", "a")
    assert [status.node.name for status in client.nodes()] == ["b"]


@pytest.mark.slow
def test_a_lease_holds_its_gpus_renews_itself_and_is_released(site):
    site.up()
    client = site.client()

    with client.lease(gpus=3, expires_after=1) as lease:
        assert (lease.node, len(lease.gpu_uuids)) == ("a", 3)
        with pytest.raises(TimeoutError), client.lease(gpus=2, timeout=2.5):
            pass
        assert client.show(lease.id).state == Workload.RUNNING
        assert not lease.lost.is_set()

    assert client.wait(lease.id).state == Workload.SUCCEEDED
    with client.lease(gpus=4, expires_after=1) as lease:
        client.cancel(lease.id)
        assert lease.lost.wait(30)


def test_a_lease_expires_when_its_holder_dies(site):
    site.up()
    program = (
        "import sys, instance_manager\n"
        "with instance_manager.Client().lease(gpus=4, expires_after=1) as lease:\n"
        "    print(lease.id, flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], env=site.env, **pipes) as holder:
        lease_id = holder.stdout.readline().strip()
        holder.kill()

    assert site.out("run", "--gpus", "4", "echo", "free") == "free\n"
    assert "expired" in site.client().show(lease_id).reason


def test_a_frozen_agent_comes_back_to_the_same_process(site):
    (site.folder / "gim.yaml").write_text("not_ready_after: 1s\n")
    site.server("--config", "gim.yaml")
    agent, client = site.agent("a"), site.client()
    service = submit(client, until_exists(site.folder / "never"), kind="service", name="web")
    process = psutil.Process(int(next(client.logs(service, follow=True))))

    agent.send_signal(signal.SIGSTOP)
    wait_until(lambda: "not answering" in client.show(service).reason)
    agent.send_signal(signal.SIGCONT)
    wait_until(lambda: not client.show(service).reason)

    assert process.is_running()
    assert (client.show(service).state, client.show(service).ended) == (Workload.RUNNING, [])


@pytest.mark.slow
def test_following_a_log_resumes_after_the_agent_restarts(site):
    site.server()
    agent, client = site.agent("a"), site.client()
    output = client.logs(submit(client, until_exists(site.folder / "go")), follow=True)
    next(output)

    agent.crash()
    (site.folder / "go").touch()
    site.agent("a")

    assert b"".join(output) == b"done\n"


def test_a_copied_data_folder_cannot_stand_in_for_its_original(site):
    site.server()
    site.agent("a").crash()
    shutil.copytree(site.folder / "a", site.folder / "copy")
    joining = ["--credentials", site.data / "agent.yaml", "--name", "a", "--fake-gpus", "T4:1"]

    assert_one_line_error(site.gim("agent", "--data-dir", "copy", *joining), "is a copy")
    site.agent("a")


def test_an_agents_flags_shape_its_node(site):
    site.server()
    (site.folder / "models/org/tiny").mkdir(parents=True)
    (site.folder / "models/org/tiny/model.safetensors").write_bytes(b"weights")
    site.agent("a")
    site.agent("b", "--pool", "p", "--label", "zone=x", "--cpus", "7", "--artifact-dir", "models")
    client = site.client()
    wait_until(lambda: client.nodes()[1].node.inventory.artifacts)

    for flags in (["--pool", "p"], ["--node-labels", "zone=x"], ["--artifact", "org/tiny"]):
        assert site.out("run", "--gpus", "1", *flags, "printenv", "GIM_NODE") == "b\n"
    assert client.nodes()[1].node.inventory.cpu_milli == 7000


@pytest.mark.programs("systemd-analyze")
def test_the_systemd_units_are_valid(pytestconfig):
    units = sorted((pytestconfig.rootpath / "deploy").glob("*.service"))

    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)

    assert (len(units), done.returncode, "gim-" in done.stderr) == (3, 0, False), done.stderr
