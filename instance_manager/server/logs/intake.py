"""Taking the output that agents send for the file store."""

import functools
from collections.abc import Callable
from typing import Final

from google.protobuf.message import DecodeError

from instance_manager.common.workloads.attempts import all_attempts
from instance_manager.controller.cluster import Cluster
from instance_manager.server.logs.archive import LogArchive
from instance_manager.server.logs.segments import log_of
from instance_manager.state.limits.names import is_workload_id
from instance_manager.state.tables import FINISHED, WORKLOADS
from instance_manager.v1.agent_pb2 import StoreLogsReply, StoreLogsRequest
from instance_manager.v1.workload_pb2 import Workload

_UNWANTED: Final = -1


class LogIntake:
    """Stores a node's pieces of logs, but only for the attempts that ran on that node."""

    def __init__(self, cluster: Cluster, archive: LogArchive, on_write: Callable[[], None]) -> None:
        self._cluster, self._archive, self._on_write = cluster, archive, on_write
        self._log_of = functools.lru_cache(20_000)(self._find_log)

    def store(self, request: StoreLogsRequest) -> StoreLogsReply:
        """It blocks. The caller has checked that the request comes from the node that it names."""
        pieces, cap = request.pieces[:], self._archive.cap
        logs = [
            self._log_of(request.node_name, piece.workload_id, piece.attempt_id) if cap else ""
            for piece in pieces
        ]
        wanted = {log: piece for log, piece in zip(logs, pieces, strict=True) if log}
        try:
            ends = self._archive.append(wanted) if wanted else {}
        finally:
            self._on_write()
        return StoreLogsReply(stored=[ends.get(log, _UNWANTED) for log in logs], cap_bytes=cap)

    def _find_log(self, node: str, workload_id: str, attempt_id: str) -> str:
        for replica in all_attempts(self._workload(workload_id)):
            if replica.attempt_id == attempt_id:
                nodes = [part.node for part in replica.parts[:]]
                return log_of(workload_id, attempt_id, nodes.index(node)) if node in nodes else ""
        return ""

    def _workload(self, key: str) -> Workload:
        """An empty one stands for a record that is missing or damaged."""
        if record := self._cluster.snapshots.get().workloads.get(key):
            return record.value
        keys = [key] if is_workload_id(key) else []
        tables, _ = self._cluster.storage.read({WORKLOADS.name: keys, FINISHED.name: keys})
        entry = tables[WORKLOADS.name].get(key) or tables[FINISHED.name].get(key)
        try:
            return WORKLOADS.decode(*entry).value if entry else Workload()
        except DecodeError:
            return Workload()
