"""`--isolate gpus` through a real agent and `gim doctor`, with real cgroups and stand-in cards."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from instance_manager.common.units import GIB
from instance_manager.common.workloads.variables import users_variables
from instance_manager.v1.workload_pb2 import Environment
from tests.agent.harness import AgentProcess, ScriptedServer, job, keep
from tests.agent.isolation.machine import Machine
from tests.support.cgroups import needs_cgroups
from tests.support.waiting import wait_until

pytestmark = needs_cgroups

# Prints the nodes that are not refused. Those with no driver fail with another error.
OPEN_ALL = """unset CUDA_VISIBLE_DEVICES
for node in /dev/nvidia* /dev/nvidia-caps/*; do
    [ -c $node ] || continue
    case $( (true < $node) 2>&1 ) in *"not permitted"*) ;; *) echo ${node##*/};; esac
done"""
COMMON = {"nvidiactl", "nvidia-uvm"}
OLD_NAME, NEW_NAME = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    machine, server = Machine(folder), ScriptedServer(folder)
    options = {"isolate": ["gpus"], "gpu_reserve_bytes": 10 * GIB, "probe_seconds": 0.5}
    agent = AgentProcess(folder / "agent", server.credentials, machine.driver.variables, **options)
    agent.prefix = machine.prefix
    server.machine, server.agent = machine, agent.start()
    try:
        server.connected()
        yield server
    finally:
        agent.close()
        server.close()


def output(site, attempt_id):
    assert site.ended(attempt_id).exit.code == 0
    return b"".join(message.data for message in site.log(attempt_id)).decode()


def run(site, script, gpus, **fields):
    attempt_id = os.urandom(4).hex()
    site.assign(job(attempt_id, script, gpus=[site.machine.uuids[n] for n in gpus], **fields))
    return output(site, attempt_id)


def variables(site, gpus, **fields):
    return dict(line.split("=", 1) for line in run(site, ["env"], gpus, **fields).splitlines())


@pytest.mark.parametrize(
    ("gpus", "own"),
    [
        ([], set()),
        ([0], {"nvidia1"}),
        ([0, 1], {"nvidia0", "nvidia1"}),
        ([3], {"nvidia2", "nvidia-cap21", "nvidia-cap22"}),
    ],
)
def test_an_attempt_opens_only_its_own_nodes(site, gpus, own):
    assert set(run(site, OPEN_ALL, gpus).split()) == COMMON | own


def test_an_attempt_inherits_no_card_that_the_agent_has_open(site):
    assert "nvidia0" in str(Path(f"/proc/{site.agent.process.pid}/fd/9").readlink())
    assert "nvidia" not in run(site, "ls -l /proc/$$/fd /proc/$PPID/fd", [])


def test_the_filter_holds_without_the_agent_and_against_a_new_card(site, tmp_path):
    os.mkfifo(go := tmp_path / "go")
    script = f"read _ < {go}; {OPEN_ALL}; touch {tmp_path}/done; read _ < {go}; {OPEN_ALL}"
    site.assign(job("lasting", script, gpus=[site.machine.uuids[1]]))
    site.running("lasting")

    def meanwhile():
        site.machine.add_node("nvidia7", 195, 7)
        go.write_text("\n")
        wait_until((tmp_path / "done").exists)

    site.restart(site.agent, meanwhile)
    site.assign(keep("lasting"))
    go.write_text("\n")
    assert sorted(output(site, "lasting").split()) == sorted([*COMMON, "nvidia0"] * 2)
    assert set(run(site, OPEN_ALL, [0]).split()) == COMMON | {"nvidia1"}


def test_indexes_count_from_zero_in_pci_order_even_beside_a_mig_card(site):
    found = variables(site, [1], gpu_indexes=True)
    assert (found["CUDA_VISIBLE_DEVICES"], found["CUDA_DEVICE_ORDER"]) == ("0", "PCI_BUS_ID")
    assert OLD_NAME not in found
    assert variables(site, [0], gpu_indexes=True)["CUDA_VISIBLE_DEVICES"] == "0"
    assert variables(site, [0, 1], gpu_indexes=True)["CUDA_VISIBLE_DEVICES"] == "1,0"
    assert variables(site, [2], gpu_indexes=True)["CUDA_VISIBLE_DEVICES"] == site.machine.uuids[2]


def test_a_share_sizes_jax_by_the_whole_card_and_does_not_pass_that_on(site):
    found = variables(site, [0], memory=21 * GIB)
    assert (found[OLD_NAME], found.get(NEW_NAME)) == ("0.25", None)
    assert OLD_NAME not in users_variables(found)


@pytest.mark.parametrize(
    "environment",
    [Environment(variables={OLD_NAME: ".1"}), Environment(inherited=[f"{NEW_NAME}=.1".encode()])],
)
def test_a_users_own_fraction_is_kept(site, environment):
    found = users_variables(variables(site, [0], memory=21 * GIB, environment=environment))
    assert [value for name, value in found.items() if name.startswith("XLA_")] == [".1"]


def test_a_card_is_closed_while_its_node_is_missing(site):
    node = site.machine.root / "dev/nvidia1"
    node.rename(hidden := node.with_name("hidden"))
    try:
        wait_until(lambda: "/dev/nvidia1 is missing" in site.inventory.gpus[0].unavailable)
        assert not site.inventory.gpus[1].unavailable
    finally:
        hidden.rename(node)
    wait_until(lambda: not site.inventory.gpus[0].unavailable)


def test_fake_gpus_are_renumbered_and_open_no_real_card(server, start_agent, tmp_path):
    start_agent(isolate=["gpus"])
    os.mknod(card := tmp_path / "card", stat.S_IFCHR | 0o600, os.makedev(195, 0))
    script = f"echo index $CUDA_VISIBLE_DEVICES; cat {card} || true"
    server.assign(job("a", script, gpus=server.uuids[1:], gpu_indexes=True))
    assert re.fullmatch("index 0\n.*Operation not permitted\n", output(server, "a"))


def gim(machine, server, folder, *arguments, start_up=""):
    program = f"{start_up}\nfrom instance_manager.__main__ import main; main()"
    places = ["--data-dir", folder / "data", "--credentials", server.credentials]
    return subprocess.run(
        [*machine.prefix, sys.executable, "-c", program, *arguments, *places],
        env=os.environ | machine.driver.variables,
        capture_output=True,
        text=True,
        timeout=60,
    )


def test_an_agent_that_can_isolate_none_of_its_gpus_exits(server, tmp_path):
    machine = Machine(tmp_path)
    machine.add_node("dxg", 62, 0)
    done = gim(machine, server, tmp_path, "agent", "--isolate", "gpus")
    assert done.returncode
    assert re.search("cannot isolate gpus: .*WSL.*; leave gpus out of --isolate", done.stderr)
    assert not server.hellos


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "failure"),
    [
        ("", None),
        ("devices.rules_for = lambda own: []", "not refused /dev/nvidia"),
        ("real = devices.rules_for; devices.rules_for = lambda own: real([])", "CUDA error 100"),
    ],
)
def test_the_doctor_passes_only_if_the_filter_works(server, tmp_path, sabotage, failure):
    machine = Machine(tmp_path)
    start_up = f"from instance_manager.agent.isolation import devices\n{sabotage}"
    flags = ["--isolate", "gpus", "--exclude-gpu", "1,2"]
    done = gim(machine, server, tmp_path, "doctor", *flags, start_up=start_up)
    (line,) = re.findall(".*isolation of GPU 0.*", done.stdout)
    assert done.returncode == bool(failure), done.stdout
    assert (failure or "ok ") in line
    assert not (tmp_path / "data").exists()
