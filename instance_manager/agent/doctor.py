"""`gim doctor`: what an agent would see on this machine, and whether it could work.

It changes nothing in the cluster, and on the machine only what `--isolate` needs for its trial.
"""

import asyncio
import dataclasses
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import grpc

from instance_manager.agent.connection import read_credentials
from instance_manager.agent.containers.apptainer import NOT_INSTALLED, Apptainer
from instance_manager.agent.data_folder import saved_node_key
from instance_manager.agent.inventory.cuda_health import answer_of, start_cuda_check
from instance_manager.agent.inventory.gpu_processes import TrackedAttempt
from instance_manager.agent.inventory.logind import remove_ipc_warning
from instance_manager.agent.inventory.monitor import InventoryMonitor
from instance_manager.agent.isolation import devices, proof
from instance_manager.agent.isolation.root import CannotIsolate
from instance_manager.agent.isolation.tree import Tree
from instance_manager.agent.node_health import describe
from instance_manager.agent.runtime.launcher import Launcher
from instance_manager.agent.runtime.self_test import SelfTest
from instance_manager.agent.runtime.state_dir import StateDir
from instance_manager.agent.settings import ISOLATION_KINDS, AgentSettings
from instance_manager.common import channels
from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import GimError
from instance_manager.common.units import format_ending, plural
from instance_manager.v1.agent_pb2 import AgentMessage, Hello
from instance_manager.v1.agent_pb2_grpc import AgentServiceStub
from instance_manager.v1.node_pb2 import Gpu, GpuUsage, Inventory

_ANSWER_SECONDS: Final = 10
_ATTEMPT_SECONDS: Final = 30


@dataclass(frozen=True)
class DoctorCheck:
    """The result of one check, which `gim doctor` prints as one line."""

    name: str
    ok: bool
    detail: str
    # It passes, but the operator should know of it.
    is_warning: bool = False


@dataclass(frozen=True)
class Diagnosis:
    """All that `gim doctor` found: the inventory that an agent would report, and each check."""

    inventory: Inventory
    usage: list[GpuUsage]
    checks: list[DoctorCheck]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


def diagnose(settings: AgentSettings) -> Diagnosis:
    """Run every check. This is safe beside a running agent. It blocks, so do not call it from an
    event loop."""
    try:
        return asyncio.run(_diagnose(settings))
    except OSError as error:
        raise GimError(
            f"cannot examine {error.filename or 'this machine'}: {error.strerror}; "
            "run this as the agent's account"
        ) from error


async def _diagnose(settings: AgentSettings) -> Diagnosis:
    state_dir = StateDir(settings.data_dir)
    unfinished = state_dir.unfinished()
    tracked_attempts = [
        TrackedAttempt(record, state_dir.folder(record.attempt_id).start) for record in unfinished
    ]
    monitor = InventoryMonitor(settings, saved_node_key(settings.data_dir), lambda: None)
    try:
        if not settings.fake_gpus:
            await monitor.read_gpus(lambda: tracked_attempts, save=False)
    finally:
        await monitor.close()
    await monitor.scan_artifacts()
    checks = [_data_dir(settings.data_dir, len(unfinished)), await _attempt()]
    checks.append(await _containers(settings, monitor))
    checks.append(_driver(monitor.inventory))
    for gpu in monitor.inventory.gpus:
        if not gpu.fake and not monitor.inventory.probe_error:
            checks.append(await _gpu(gpu, monitor.cuda_indexes, settings.probe_deadline_seconds))
    for kind in ISOLATION_KINDS:
        checks += await _isolation(kind, settings, monitor)
    if warning := remove_ipc_warning(os.geteuid()):
        checks.append(DoctorCheck("shared memory", True, warning, is_warning=True))
    try:
        credentials = read_credentials(settings)
    except GimError as error:
        checks.append(DoctorCheck("credentials", False, str(error)))
    else:
        pinned = unfinished[0].cluster_id if unfinished else ""
        await monitor.detect_address(credentials.addresses[0])
        checks += [_server(credentials, address, pinned) for address in credentials.addresses]
    return Diagnosis(monitor.inventory, monitor.usage, checks)


def _data_dir(folder: Path, unfinished: int) -> DoctorCheck:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return DoctorCheck(
            "data folder", True, f"{folder}: {plural(unfinished, 'unfinished attempt')}"
        )
    return DoctorCheck(
        "data folder", False, f"cannot write in {nearest}; choose another with --data-dir"
    )


async def _attempt() -> DoctorCheck:
    """Run `true` under a real supervisor, in a folder that no running agent uses."""
    launcher = Launcher()
    try:
        with tempfile.TemporaryDirectory(prefix="gim-doctor-") as folder:
            async with asyncio.timeout(_ATTEMPT_SECONDS):
                ended = await SelfTest(Path(folder), launcher).run_an_attempt()
    except TimeoutError:
        return DoctorCheck("attempts", False, "a trial attempt does not end")
    except Exception as error:
        return DoctorCheck("attempts", False, f"cannot start work: {describe(error)}")
    finally:
        await launcher.close()
    if ended.code != 0:
        reason = ended.reason or f"it exited with {ended.code}"
        return DoctorCheck("attempts", False, f"a trial attempt failed: {reason}")
    return DoctorCheck("attempts", True, "a trial attempt ran under a supervisor")


async def _containers(settings: AgentSettings, monitor: InventoryMonitor) -> DoctorCheck:
    """A runtime that nobody named is optional, so its faults are only warnings."""
    launcher = Launcher()
    try:
        with tempfile.TemporaryDirectory(prefix="gim-doctor-") as folder:
            apart = dataclasses.replace(settings, data_dir=Path(folder))
            apptainer = Apptainer(apart, launcher, monitor.set_container_runtime)
            await apptainer.check()
    finally:
        await launcher.close()
    if apptainer.problem == NOT_INSTALLED:
        return DoctorCheck("containers", True, "none; install Apptainer to run work with --image")
    if apptainer.problem:
        is_optional = settings.apptainer is None
        detail = f"work with --image cannot run here: {apptainer.problem}"
        return DoctorCheck("containers", is_optional, detail, is_warning=is_optional)
    allowed = ", ".join(monitor.inventory.allowed_mounts) or "none (see --allow-mount)"
    detail = f"{monitor.inventory.container_runtime} ran a trial container; mounts: {allowed}"
    return DoctorCheck("containers", True, detail)


def _driver(inventory: Inventory) -> DoctorCheck:
    if inventory.probe_error:
        return DoctorCheck("GPUs", False, inventory.probe_error)
    if not inventory.gpus:
        return DoctorCheck("GPUs", True, f"none, so this is a CPU node: {inventory.no_gpu_reason}")
    noun = "fake GPU" if inventory.gpus[0].fake else "GPU"
    return DoctorCheck("GPUs", True, plural(len(inventory.gpus), noun))


async def _gpu(
    gpu: Gpu, indexes: Mapping[str, int], deadline_seconds: float, group: Path | None = None
) -> DoctorCheck:
    """Whether a child process that is assigned this GPU gets it, and no other."""
    name = f"GPU {gpu.index} ({gpu.uuid})"
    if gpu.unavailable:
        return DoctorCheck(name, False, gpu.unavailable)
    child = await start_cuda_check([gpu.uuid], indexes, group)
    if (answer := await answer_of(child, deadline_seconds)) is None:
        return DoctorCheck(name, False, "CUDA does not answer")
    if child.returncode:
        why = answer or f"it {format_ending(child.returncode)}"
        return DoctorCheck(name, False, f"a child process cannot use CUDA: {why}")
    if answer != gpu.uuid.removeprefix("GPU-").removeprefix("MIG-"):
        return DoctorCheck(name, False, f"a child process assigned this GPU got {answer or 'none'}")
    # An operator may have cleared it, which only the server knows.
    fault = f"; its last fault: {gpu.fault.reason}" if gpu.HasField("fault") else ""
    return DoctorCheck(name, True, f"a child process assigned this GPU gets it{fault}")


async def _isolation(
    kind: str, settings: AgentSettings, monitor: InventoryMonitor
) -> list[DoctorCheck]:
    """Try a kind that was asked for, in a tree that no running agent uses. Others cannot fail."""
    name = f"isolate {kind}"
    if kind not in settings.isolate:
        outlook = proof.foreseen_obstacle(kind) or f"add --isolate {kind} to try it"
        return [DoctorCheck(name, True, f"off; {outlook}")]
    with tempfile.TemporaryDirectory(prefix="gim-doctor-") as folder:
        tree = Tree(replace(settings, data_dir=Path(folder), isolate=(kind,)), node_key="")
        try:
            tree.open(())
            if kind != "gpus":
                return [DoctorCheck(name, True, "a child process ran in a cgroup with a limit")]
            monitor.check_isolation()
            return await _gpu_isolation(tree, settings, monitor)
        except CannotIsolate as error:
            return [DoctorCheck(name, False, str(error))]
        except OSError as error:
            return [DoctorCheck(name, False, describe(error))]
        finally:
            tree.close()


async def _gpu_isolation(
    tree: Tree, settings: AgentSettings, monitor: InventoryMonitor
) -> list[DoctorCheck]:
    name, deadline = "isolate gpus", settings.probe_deadline_seconds
    nodes = proof.others_nodes(())
    with tree.trial_group() as group:
        problem = await proof.try_nodes(group, (), nodes, deadline)
    if problem or nodes:
        success = f"a child process with no claim is refused {plural(len(nodes), 'device node')}"
        checks = [DoctorCheck(name, not problem, problem or success)]
    else:
        detail = "a filter can be attached, but there is no real GPU to prove it on"
        checks = [DoctorCheck(name, True, detail, is_warning=True)]
    for gpu in monitor.inventory.gpus:
        if not (gpu.fake or gpu.unavailable or monitor.inventory.probe_error):
            checks.append(await _isolated_gpu(gpu, tree, monitor, deadline))
    if settings.mps:
        detail = "its server runs outside the attempts' cgroups, so no filter applies to it"
        checks.append(DoctorCheck("MPS", True, detail, is_warning=True))
    return checks


async def _isolated_gpu(
    gpu: Gpu, tree: Tree, monitor: InventoryMonitor, deadline_seconds: float
) -> DoctorCheck:
    """Whether a child in the group of an attempt with this GPU can use it, and open no other."""
    name = f"isolation of GPU {gpu.index}" + f" ({gpu.uuid})" * bool(gpu.mig_parent)
    own = devices.own_nodes([gpu.uuid], monitor.cards)
    with tree.trial_group(own) as group:
        cuda = await _gpu(gpu, monitor.indexes_for([gpu.uuid]), deadline_seconds, group)
        if not cuda.ok:
            return replace(cuda, name=name)
        others = proof.others_nodes(own)
        problem = await proof.try_nodes(group, own, others, deadline_seconds)
    success = f"CUDA works under its filter, which refuses {plural(len(others), 'other node')}"
    return DoctorCheck(name, not problem, problem or success)


def _server(credentials: Credentials, address: str, pinned_cluster: str) -> DoctorCheck:
    name = f"server {address}"
    try:
        with channels.open_channel(grpc, credentials, address) as channel:
            # A Hello that names no node is welcomed, and nothing is stored.
            answers = AgentServiceStub(channel).Connect(
                iter([AgentMessage(hello=Hello())]),
                metadata=channels.call_metadata(credentials),
                timeout=_ANSWER_SECONDS,
            )
            cluster_id = next((answer.welcome.cluster_id for answer in answers), "")
    except grpc.RpcError as error:
        return DoctorCheck(name, False, " ".join((error.details() or error.code().name).split()))
    if not cluster_id:
        return DoctorCheck(name, False, "it sent no Welcome")
    if pinned_cluster not in ("", cluster_id):
        return DoctorCheck(
            name, False, f"this node still runs work of the cluster {pinned_cluster}"
        )
    return DoctorCheck(name, True, f"the cluster {cluster_id} accepts the token")
