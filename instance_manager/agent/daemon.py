"""Building the agent from its parts, and running it."""

import asyncio
import contextlib
from collections.abc import Callable

from instance_manager.agent import subprocesses
from instance_manager.agent.attempts.dependencies import AttemptDependencies
from instance_manager.agent.attempts.manager import AttemptManager
from instance_manager.agent.clone_check import check_not_copied
from instance_manager.agent.connection import ServerConnection, read_credentials
from instance_manager.agent.containers.apptainer import Apptainer
from instance_manager.agent.data_folder import take_data_folder
from instance_manager.agent.files.cache import ChunkCache
from instance_manager.agent.files.keep_record import has_keep_record
from instance_manager.agent.files.link import LeaderAddress
from instance_manager.agent.files.restoring import RestoreStep
from instance_manager.agent.files.scratch import ScratchFolders
from instance_manager.agent.files.storing import KeptFilesSender
from instance_manager.agent.files.upload import UploadStep
from instance_manager.agent.images.cache import ImageCache
from instance_manager.agent.images.step import ImageStep
from instance_manager.agent.inventory.monitor import InventoryMonitor
from instance_manager.agent.isolation.tree import Tree
from instance_manager.agent.node_health import NodeHealth
from instance_manager.agent.runtime.launcher import Launcher
from instance_manager.agent.runtime.process_driver import ProcessDriver
from instance_manager.agent.runtime.self_test import SelfTest
from instance_manager.agent.runtime.state_dir import StateDir
from instance_manager.agent.sampling.sampler import UsageSampler
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import GimError
from instance_manager.v1.node_pb2 import Inventory


async def run_agent(
    settings: AgentSettings, on_joined: Callable[[Inventory], None] = lambda _: None
) -> None:
    """Run until cancelled, which leaves all work running. Raises GimError on fatal trouble.

    `on_joined` is called once, when a server first welcomes the node.
    """
    subprocesses.start_threads()
    credentials = await asyncio.to_thread(read_credentials, settings)
    try:
        async with contextlib.AsyncExitStack() as stack:
            node_key = await take_data_folder(settings, stack)
            await asyncio.to_thread(check_not_copied, settings.data_dir)
            state_dir, tree = StateDir(settings.data_dir), Tree(settings, node_key)
            stack.callback(tree.close)
            await asyncio.to_thread(lambda: tree.open(state_dir.unfinished()))
            changed = asyncio.Event()
            monitor = InventoryMonitor(settings, node_key, changed.set)
            stack.push_async_callback(monitor.close)
            sampler = UsageSampler(settings, monitor)
            await asyncio.to_thread(sampler.load)
            stack.push_async_callback(sampler.save)
            launcher = Launcher(on_start=tree.scope.adopt)
            stack.push_async_callback(launcher.close)
            images = ImageCache(
                settings.data_dir.absolute() / "images",
                settings.image_cache_bytes,
                monitor.set_image_keys,
            )
            health = await _first_health(settings, launcher, monitor, tree, images)
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            tasks.create_task(health.watch())
            apptainer = Apptainer(settings, launcher, monitor.set_container_runtime)
            await apptainer.check()
            tasks.create_task(apptainer.watch())
            images.load((each.attempt_id, each.image_file) for each in state_dir.unfinished())
            leader = LeaderAddress(settings.node_name, node_key)
            chunks = ChunkCache(
                settings.data_dir.absolute() / "uploads", settings.upload_cache_bytes
            )
            await asyncio.to_thread(chunks.clear)
            folders = ScratchFolders(settings)
            await asyncio.to_thread(lambda: folders.load(state_dir.unfinished()))
            restore = RestoreStep(settings, leader, state_dir, folders)
            dependencies = AttemptDependencies(
                ProcessDriver(state_dir, launcher),
                state_dir,
                health,
                monitor.cuda_setup_fault,
                tree,
                apptainer=apptainer,
                prepare_steps=[
                    ImageStep(settings, lambda: apptainer.program, images),
                    UploadStep(settings, leader, chunks, folders, restore.overlay),
                    restore,
                ],
                collect_step=KeptFilesSender(state_dir, leader, folders),
                usage_totals=sampler.totals,
            )
            attempts = AttemptManager(settings, monitor, dependencies, tasks, changed.set)
            folders.is_owed = lambda attempt_id: (
                attempts.collections.may_come(attempt_id) and has_keep_record(state_dir, attempt_id)
            )
            await attempts.recover()
            tasks.create_task(folders.watch())
            await monitor.start(tasks, attempts.tracked_attempts, attempts.flag_over_claim)
            await sampler.start(tasks, attempts.tracked_attempts)
            connection = ServerConnection(
                settings, node_key, monitor, attempts, sampler, changed, on_joined, leader
            )
            await connection.run(credentials)
    except* (GimError, OSError) as group:
        error = group.exceptions[0]
        if isinstance(error, GimError):
            raise error from None
        raise GimError(f"the agent cannot go on: {error}; its work is left running") from error


async def _first_health(
    settings: AgentSettings,
    launcher: Launcher,
    monitor: InventoryMonitor,
    tree: Tree,
    images: ImageCache,
) -> NodeHealth:
    """Start the launcher and try the disk, so that a node that is unwell joins as closed."""
    test = SelfTest(settings.data_dir, launcher)

    async def full_check() -> None:
        images.check_room()
        await asyncio.to_thread(tree.check)
        await test.run_an_attempt()

    health = NodeHealth(test.write_a_file, full_check, monitor.set_trouble, settings.probe_seconds)
    try:
        await launcher.start()
    except OSError as error:
        health.close(OSError(f"cannot start its launcher: {error.strerror}"))
    await health.check()
    return health
