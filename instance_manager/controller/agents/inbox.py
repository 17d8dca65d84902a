"""Agents' reports, from their arrival until the store reflects them."""

import threading
from collections.abc import Mapping

from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.agent_pb2 import Report


class ReportInbox:
    """Keeps each node's latest report, as each is whole.

    `put` is safe from any thread. The rest belongs to the control loop's.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reports: dict[str, Report] = {}
        # For each node of which `pending` has given a report: whether it has logs yet to send, and
        # the version of the assignments that it had applied.
        self.owes_logs: dict[str, bool] = {}
        self.applied_versions: dict[str, int] = {}

    def put(self, node: str, report: Report) -> None:
        with self._lock:
            self._reports[node] = report

    def pending(self) -> dict[str, Report]:
        with self._lock:
            reports = dict(self._reports)
        for node, report in reports.items():
            self.owes_logs[node] = report.owes_logs
            self.applied_versions[node] = report.applied_version
        return reports

    def drop_spent(self, without_news: Mapping[str, Report], snapshot: Snapshot) -> None:
        """A report stays until a pass finds nothing new in it, so a conflict cannot lose it; nor
        can a snapshot that is older than the set which the report answers."""
        with self._lock:
            for node, report in without_news.items():
                if report.applied_version <= snapshot.version and self._reports[node] is report:
                    del self._reports[node]

    def forget_removed_nodes(self, snapshot: Snapshot) -> None:
        if len(self.owes_logs) > 2 * len(snapshot.nodes):
            # A node that is newer than the snapshot still has its report here.
            for node in self.owes_logs.keys() - snapshot.nodes.keys() - self.pending().keys():
                del self.owes_logs[node], self.applied_versions[node]
