"""Passing a caller's signal on to the nodes that run a workload."""

import asyncio
import contextlib
import secrets
from collections import defaultdict
from typing import Final

from instance_manager.common.errors import Unavailable, WrongState
from instance_manager.common.workloads.signals import check_signal, target_name
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands import signals
from instance_manager.controller.commands.auth import Caller, check_owner
from instance_manager.controller.commands.lookup import LookupResult, find
from instance_manager.server.agents.stream_relay import StreamRelay
from instance_manager.server.lanes import in_lane
from instance_manager.server.snapshot_watcher import SnapshotWatcher
from instance_manager.state.events import event
from instance_manager.state.limits.check import within_limits
from instance_manager.v1.agent_pb2 import SignalTarget, StreamRequest
from instance_manager.v1.stream_service_pb2 import Frame, SendSignalReply, SendSignalRequest
from instance_manager.v1.workload_pb2 import Part

# A command runs a moment before the server hears that it does.
_START_SECONDS: Final = 3.0
# This is longer than the agent waits for a supervisor.
_ANSWER_SECONDS: Final = 15.0
_NODES_AT_ONCE: Final = 256


class SignalRelay:
    """Checks who sends a signal, records it, and has each part's supervisor deliver it."""

    def __init__(self, cluster: Cluster, watcher: SnapshotWatcher, streams: StreamRelay) -> None:
        self._cluster, self._watcher, self._streams = cluster, watcher, streams

    async def send(self, request: SendSignalRequest, caller: Caller) -> SendSignalReply:
        check_signal(request.signal)
        found = await self._find_started(request, caller)
        by_node: defaultdict[str, list[tuple[str, Part]]] = defaultdict(list)
        workloads = (record.value for record in found.records)
        for attempt_id, part in signals.chosen_parts(workloads, request, Part.RUNNING):
            by_node[part.node].append((attempt_id, part))
        if not by_node:
            raise signals.nothing_runs(found.workload, request)
        # The event comes first, so that hanging up early cannot avoid it.
        await in_lane(self._record, caller, found.id, request)

        key = request.idempotency_key or secrets.token_hex(16)
        target = SignalTarget(signal=request.signal, idempotency_key=key)
        counts: list[int] = []
        failures: defaultdict[str, list[str]] = defaultdict(list)
        turns = asyncio.Semaphore(_NODES_AT_ONCE)

        async def send_to(node: str, parts: list[tuple[str, Part]]) -> None:
            async with turns:
                for position, (attempt_id, part) in enumerate(parts):
                    try:
                        if (count := await self._deliver(attempt_id, part, target)) is not None:
                            counts.append(count)
                    except WrongState as refusal:
                        failures[node].append(str(refusal))
                    except Unavailable:
                        failures[node] += ["the agent does not answer"] * (len(parts) - position)
                        return

        await asyncio.gather(*(send_to(node, parts) for node, parts in by_node.items()))
        if failures:
            raise signals.shortfall(request.signal.name, len(counts), failures)
        if not counts:
            raise WrongState(f"workload {found.id} has just ended, so it got no signal")
        return SendSignalReply(processes=min(sum(counts), 2**32 - 1))

    async def _find_started(self, request: SendSignalRequest, caller: Caller) -> LookupResult:
        def read(reference: str) -> LookupResult:
            found = find(self._cluster.storage, self._cluster.snapshots.get(), reference, caller)
            check_owner(caller, found.records[0].value)
            signals.check_not_lease(found.records[0].value)
            return found

        found = await in_lane(read, request.workload)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                # An array may always have a member that is starting.
                while (record := found.records[0]).value.id == found.id and any(
                    signals.chosen_parts([record.value], request, Part.ASSIGNED)
                ):
                    await self._watcher.after_change(found.id, record.version)
                    found = await in_lane(read, found.id)
        return found

    def _record(self, caller: Caller, workload_id: str, request: SendSignalRequest) -> None:
        which = [f"{k} {getattr(request, k)}" for k in ("replica", "part") if request.HasField(k)]
        action = f"signal {request.signal.name}"
        detail = ", ".join([f"to {target_name(request.signal)}", *which])
        now = self._cluster.clock.time()
        logged = event(now, caller.name, "workload", workload_id, action, detail)
        self._cluster.change(lambda _: (logged, None))

    async def _deliver(self, attempt_id: str, part: Part, target: SignalTarget) -> int | None:
        """Return how many processes got it, or None if the part has just ended."""
        if obstacle := signals.obstacle(self._watcher.latest, part):
            raise WrongState(obstacle)
        request, answer = StreamRequest(attempt_id=attempt_id, signal=target), Frame()
        async with self._streams.dialled(part.node, request) as node:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    answer = within_limits(await anext(node.frames, answer))
        if answer.HasField("signalled"):
            return answer.signalled
        if not answer.HasField("refusal"):
            raise Unavailable
        if not answer.refusal.temporary:
            raise WrongState(answer.refusal.message)
        return None
