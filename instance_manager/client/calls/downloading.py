"""Fetching the files that jobs have kept."""

import os
from pathlib import Path

from instance_manager.client.calls.workloads import WorkloadCalls
from instance_manager.client.options import Reference


class DownloadCalls(WorkloadCalls):
    """The call that brings a job's results to this machine."""

    async def download(
        self,
        workload: Reference,
        folder: str | os.PathLike[str],
    ) -> list[Path]:
        """Fetch a job's latest kept files to `folder/PATH`, replacing files of the same names.

        Each member of an array gets a folder named by its id, and each of several replicas one
        named `replica-N`. Returns the folders that were written to, and raises NotFound if nothing
        is stored. Progress is shown if standard error is a terminal.
        """
        from instance_manager.client.files.download import download
        from instance_manager.client.files.progress import ProgressLine

        found = await self.show(workload)
        members = [await self.show(member) for member in found.members] or [found]
        with ProgressLine() as progress:
            return await download(self._connection, found, members, folder, progress)
