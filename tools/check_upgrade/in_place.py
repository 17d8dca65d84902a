"""The package is replaced under a running server and agent."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from instance_manager import Workload
from instance_manager.common import procfs
from instance_manager.common.units import GIB
from tests.agent.stand_in import StandIn
from tests.support.waiting import wait_until
from tools.check_upgrade.fleet import TIMEOUT_SECONDS, Fleet
from tools.check_upgrade.steps import (
    both_daemons_stop_cleanly,
    gim_check_finds_nothing,
    running_work_is_undisturbed,
)
from tools.release import ROOT

# Loads `gim doctor`, and runs it only when its input is closed.
DELAYED_DOCTOR = """
import sys
from pathlib import Path
from instance_manager.agent.doctor import diagnose
from instance_manager.agent.settings import AgentSettings
print("loaded", flush=True)
sys.stdin.read()
print(*diagnose(AgentSettings(*map(Path, sys.argv[1:]))).checks, sep="\\n")
"""


def start_an_installed_release(fleet: Fleet) -> None:
    """Its GPUs are read through NVML, since an agent with fake GPUs starts no probe."""
    _install(fleet.released, fleet.installed)
    fleet.gpus = StandIn(fleet.folder, cards=2)
    fleet.variables |= fleet.gpus.variables
    (fleet.folder / "config.yaml").write_text("pools: []")
    fleet.start_server(fleet.installed, "--config", fleet.folder / "config.yaml")
    fleet.start_agent(fleet.installed, fake_gpus="")
    fleet.client.submit(fleet.work("before"), name="before", gpus=1)
    fleet.wait_until_running("before")
    fleet.doctor = fleet.cleanup.enter_context(
        subprocess.Popen(
            [sys.executable, "-c", DELAYED_DOCTOR, *fleet.agent_paths],
            env=fleet.environment(fleet.installed),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
    )
    assert fleet.doctor.stdout and fleet.doctor.stdout.readline() == "loaded\n"


def replace_the_installed_files(fleet: Fleet) -> None:
    """The agent's helper programs are killed too, so that it starts them from the new files."""
    _install(ROOT, fleet.installed)
    agent = fleet.daemons["agent"].pid
    helpers = [process for process in procfs.descendants(agent) if process.parent == agent]
    assert len(helpers) == 2, f"expected the launcher and the probe, found {helpers}"
    for helper in helpers:
        procfs.send_signals(helper.id, signal.SIGKILL)


def the_released_doctor_uses_the_new_cuda_check(fleet: Fleet) -> None:
    report = fleet.doctor.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert report.count("assigned this GPU gets it") == 2 and "ok=False" not in report, report


def the_released_agent_reads_the_new_probe(fleet: Fleet) -> None:
    fleet.gpus.set(0, memory=40 * GIB)

    def sizes() -> list[int]:
        return [gpu.memory_bytes for gpu in fleet.client.nodes()[0].node.inventory.gpus]

    wait_until(lambda: sizes() == [40 * GIB, 80 * GIB], pause=0.1)


def the_released_agent_runs_work_under_the_new_supervisor(fleet: Fleet) -> None:
    for name in ("exits", "stopped"):
        fleet.client.submit(fleet.work(name), name=name, gpus=1)
    fleet.wait_until_running("exits")
    running_work_is_undisturbed(fleet)
    for name in ("before", "exits"):
        fleet.finish(name, 4)
        fleet.expect_end(name, Workload.FAILED, 4)
    fleet.wait_until_running("stopped")
    fleet.client.cancel("stopped")
    fleet.expect_end("stopped", Workload.CANCELLED, 128 + signal.SIGTERM)


def the_released_server_loads_the_new_providers(fleet: Fleet) -> None:
    """A server imports a provider's module only when a pool first names it."""
    listing = ["echo", json.dumps({"machines": []})]
    programs = {"launch": ["false"], "list": listing, "terminate": ["false"]}
    pools = [
        {"name": "here", "provider": "local", "max_machines": 0},
        {"name": "rack", "provider": "command", "max_machines": 0, "settings": programs},
    ]
    (fleet.folder / "config.yaml").write_text(json.dumps({"pools": pools}))
    wait_until(
        lambda: {"here", "rack"} <= {pool.name for pool in fleet.client.pools().pools}, pause=0.1
    )


def _install(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    # As in their wheels: the release has `storage`, which has since become `gim_storage`.
    moved = source / "storage/gim_storage"
    for package in (source / "instance_manager", moved if moved.exists() else source / "storage"):
        shutil.copytree(package, target / package.name)


STEPS = (
    start_an_installed_release,
    replace_the_installed_files,
    the_released_doctor_uses_the_new_cuda_check,
    the_released_agent_reads_the_new_probe,
    the_released_agent_runs_work_under_the_new_supervisor,
    the_released_server_loads_the_new_providers,
    gim_check_finds_nothing,
    both_daemons_stop_cleanly,
)
