"""Submitting work."""

import contextlib
import functools
import logging
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Unpack

from instance_manager.client.calls.base import as_text, check_same, new_key
from instance_manager.client.calls.queue import QueueCalls
from instance_manager.client.calls.workloads import WorkloadCalls
from instance_manager.client.lease import Renewal
from instance_manager.client.options import (
    Reference,
    RunOptions,
    WorkloadOptions,
    WorkloadOverrides,
)
from instance_manager.client.output import copy_output
from instance_manager.client.rpc import Rpc
from instance_manager.common.errors import GimError, NotFound, Unavailable
from instance_manager.v1 import workload_service_pb2 as api
from instance_manager.v1.queue_service_pb2 import Explanation
from instance_manager.v1.workload_pb2 import Workload

log = logging.getLogger(__name__)

_rpc = functools.partial(Rpc, api)


def _given(options: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in options.items() if value is not None}


def _submission(command: Sequence[str], options: Mapping[str, object]) -> api.Submission:
    # Imported here, as only the calls that submit need it.
    from instance_manager.client.request import submission_for

    return submission_for(command, _given(options))


class SubmitCalls(WorkloadCalls, QueueCalls):
    """The calls that make workloads."""

    async def submit(
        self,
        command: Sequence[str],
        *,
        idempotency_key: str = "",
        **options: Unpack[WorkloadOptions],
    ) -> Workload:
        """Queue a workload. Options are a workload file's keys: `gpus="H100:2"`, `time="2h"`.

        A reply that is lost is asked for again. A key makes a rerun of your program as safe.
        """
        submissions = await self._upload([_submission(command, options)])
        return (await self._submit(submissions, False, idempotency_key))[0]

    async def dry_run(
        self, command: Sequence[str], **options: Unpack[WorkloadOptions]
    ) -> Explanation:
        """What `why` would say of this workload, which is not submitted."""
        (submission,) = await self._upload([_submission(command, options)], dry_run=True)
        return await self._explain(dry_run=submission)

    async def apply(
        self,
        path: str | os.PathLike[str],
        *,
        idempotency_key: str = "",
        **overrides: Unpack[WorkloadOverrides],
    ) -> list[Workload]:
        """Submit all of a file's workloads, or none. A live service of the same name is updated."""
        from instance_manager.client.request import submissions_in

        read = functools.partial(submissions_in, Path(path), _given(overrides))
        submissions = await self._upload(await self._driver.offload(read))
        return await self._submit(submissions, True, idempotency_key)

    async def run(
        self,
        command: Sequence[str],
        *,
        output: BinaryIO | str | Path | None = None,
        **options: Unpack[RunOptions],
    ) -> Workload:
        """Submit, copy the output (by default to standard output), and return the finished job.

        An interruption, or cancelling the task, cancels the job. An `output` that is a path means
        a file on the node, as it does for `submit`.
        """
        file, stream = (output, None) if isinstance(output, str | Path) else (None, output)
        made: list[Workload] = []
        (submission,) = await self._upload([_submission(command, {**options, "output": file})])
        try:
            await self._submit_into(made, submission)
            await self._copy_output(made[0], stream or sys.stdout.buffer)
            return await self.wait(made[0])
        except BaseException:
            if made:
                await self._driver.uninterrupted(self._abandon(made[0]))
            raise

    async def resubmit(self, workload: Reference) -> Workload:
        """Your own finished workload, again. Of an array: the members that did not succeed."""
        request = api.ResubmitRequest(
            workload=(await self.show(workload)).id, idempotency_key=new_key()
        )
        made: Workload = await self._connection.call_until_answered(_rpc("Resubmit"), request)
        for warning in made.warnings:
            log.warning("%s", warning)
        return made

    async def _upload(
        self, submissions: list[api.Submission], dry_run: bool = False
    ) -> list[api.Submission]:
        """Store the folders that these name, and return them ready to be sent."""
        if uploading := [each for each in submissions if each.spec.upload]:
            from instance_manager.client.files.upload import store_uploads

            await store_uploads(self._connection, uploading, dry_run)
        return submissions

    async def _submit(
        self, submissions: list[api.Submission], update: bool, key: str = ""
    ) -> list[Workload]:
        request = api.SubmitRequest(
            submissions=submissions,
            update_services=update,
            idempotency_key=as_text(key) or new_key(),
        )
        reply = await self._connection.call_until_answered(_rpc("Submit"), request)
        for warning in reply.warnings:
            log.warning("%s", warning)
        return list(reply.workloads)

    async def _submit_into(self, made: list[Workload], submission: api.Submission) -> None:
        """A task that is cancelled meanwhile still learns what it made, so that it can end it."""

        async def submit() -> None:
            made.extend(await self._submit([submission], False))

        await self._driver.uninterrupted(submit())

    async def _copy_output(self, workload: Workload, out: BinaryIO) -> None:
        await copy_output(self._driver, self.logs, workload, out)

    async def _abandon(self, job: Workload) -> None:
        """Its errors are not raised, as they would take the place of the interruption."""
        try:
            await self.cancel(job)
        except NotFound:
            pass
        except (GimError, ValueError) as error:  # The latter, if the client has been closed.
            log.warning("job %s could not be cancelled: %s", job.id, error)

    async def _take_lease(
        self, timeout: float | None, expires_after: float, options: Mapping[str, object]
    ) -> Renewal:
        """Wait for a lease's GPUs. The caller must pass the result to `_end_lease`."""
        submission = _submission([], {**options, "inherit_env": False})
        submission.ClearField("environment")
        submission.spec.kind, submission.spec.lease_seconds = submission.spec.LEASE, expires_after
        made: list[Workload] = []
        asked_at, renewal = time.monotonic(), None
        try:
            await self._submit_into(made, submission)
            request = api.LeaseRequest(workload=made[0].id)
            renew = functools.partial(self._call, _rpc("RenewLease"), request)
            renewal = Renewal(self._driver, renew, made[0], asked_at)
            await renewal.granted(await self.wait(made[0], until="running", timeout=timeout))
        except BaseException:
            if renewal:
                await self._end_lease(renewal)
            elif made:
                await self._driver.uninterrupted(self._release(made[0]))
            raise
        return renewal

    async def _end_lease(self, renewal: Renewal) -> None:
        renewal.stop()
        await self._driver.uninterrupted(self._release(renewal.workload))

    async def _release(self, lease: Workload) -> None:
        with contextlib.suppress(Unavailable, NotFound):  # It will expire, or is gone.
            check_same(lease, await self.show(lease))
            await self._call(_rpc("ReleaseLease"), api.LeaseRequest(workload=lease.id))
