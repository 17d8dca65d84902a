"""Turning a checked request into the message that the server takes."""

import os
import shutil
from collections.abc import Container
from pathlib import Path

from instance_manager.client.request.fields import AutoscaleRequest, WorkloadRequest
from instance_manager.common import procfs
from instance_manager.common.errors import InvalidInput
from instance_manager.common.paths import full_path
from instance_manager.common.workloads.variables import users_variables
from instance_manager.v1.workload_pb2 import (
    Autoscale,
    Dependency,
    Environment,
    Interactive,
    Resources,
    TerminalSize,
    WorkloadSpec,
)
from instance_manager.v1.workload_service_pb2 import Submission

# A spec cannot tell a 0 that was typed from one that was left out, for the server to fill in.
_MAY_HAVE_DEFAULTS = ("cpus", "memory", "time", "gpu_indexes", "rendezvous_port")


def to_submission(request: WorkloadRequest, given: Container[str]) -> Submission:
    """`given` holds the keys that the user wrote."""
    declined = [k for k in _MAY_HAVE_DEFAULTS if k in given and not getattr(request, k)]
    try:
        return Submission(
            spec=_spec(request, given),
            environment=_environment(request),
            declined_defaults=declined,
        )
    except InvalidInput:
        raise
    except UnicodeError:
        raise InvalidInput(
            "the command, its folder, a name or a variable is not UTF-8; rename it"
        ) from None
    except ValueError:
        raise InvalidInput("an amount is too large; check its unit") from None


def _spec(request: WorkloadRequest, given: Container[str]) -> WorkloadSpec:
    return WorkloadSpec(
        kind=WorkloadSpec.Kind.Value(request.kind.upper()),
        name=request.name,
        command=request.command,
        resources=Resources(
            cpu_milli=request.cpus,
            memory_bytes=request.memory,
            gpus=request.gpus.whole,
            gpu_share_milli=request.gpus.share_milli,
            gpu_memory_bytes=request.gpu_memory,
            min_gpu_memory_bytes=request.min_gpu_memory,
            gpu_models=request.gpus.models,
            gpu_uuids=request.gpu_uuids,
            mix_gpu_models=request.mix_gpu_models,
            named_resources={name: n for name, n in request.resources.items() if n},
        ),
        replicas=request.replicas,
        min_replicas=request.min_replicas,
        nodes=request.nodes,
        exclusive=request.exclusive,
        lead_only=request.lead_only,
        priority=request.priority,
        project=request.project,
        labels=request.labels,
        time_limit_seconds=request.time,
        grace_seconds=request.grace,
        strategy=request.strategy,
        retries=request.retries,
        node_labels=request.node_labels,
        pool=request.pool,
        node_names=request.node,
        excluded_nodes=request.exclude,
        max_replicas_per_node=request.max_replicas_per_node,
        artifact=request.artifact,
        draft_artifact=request.draft_artifact,
        preemptible=request.preemptible,
        hold=request.hold,
        start_at=request.start,
        dependencies=[
            *(Dependency(workload=name) for name in request.after),
            *(Dependency(workload=name, any_end=True) for name in request.after_any),
            *(Dependency(workload=name, failure=True) for name in request.after_failure),
        ],
        singleton=request.singleton,
        array=request.array.indexes,
        array_limit=request.array.limit,
        wait_for_nodes=request.wait_for_nodes,
        port=request.port,
        readiness=request.readiness,
        serves=request.serves,
        callers=request.callers,
        public=request.public,
        drain_seconds=request.drain_timeout,
        autoscale=_autoscale(request.autoscale) if request.autoscale else None,
        gpu_indexes=request.gpu_indexes,
        rendezvous_port=request.rendezvous_port,
        job_token=request.job_token,
        image=request.image,
        mounts=request.mount,
        # `store_uploads` puts the snapshot's id in place of the folder.
        upload=str(full_path(request.upload)) if request.upload else "",
        output=str(request.output or ""),
        error=str(request.error or ""),
        truncate=request.truncate,
        warn_signal=request.warn_signal,
        keep=request.keep,
        interactive=_interactive(request, given),
        layers=request.layers,
        min_gpu_layers=request.min_gpu_layers,
    )


def _interactive(request: WorkloadRequest, given: Container[str]) -> Interactive | None:
    if not (request.interactive or request.tty):
        if "detach_timeout" in given:
            raise InvalidInput("only a job with -i or -t can be detached; set one of them")
        return None
    columns, rows = (min(side, 65_535) for side in shutil.get_terminal_size())
    return Interactive(
        stdin=request.interactive,
        tty=request.tty,
        size=TerminalSize(rows=rows, columns=columns) if request.tty else None,
        detach_seconds=request.detach_timeout,
    )


def _environment(request: WorkloadRequest) -> Environment:
    variables = users_variables(dict(os.environ)).items() if request.inherit_env else ()
    if request.upload:
        folder = _inside_upload(request.working_dir or Path(), request.upload)
    else:
        folder = str(full_path(request.working_dir or Path()))
    terminal = {"TERM": os.environ.get("TERM") or "xterm"} if request.tty else {}
    return Environment(
        working_dir=folder,
        working_dir_required=bool(folder and request.working_dir),
        variables={**terminal, **request.env},
        inherited=[os.fsencode(f"{k}={v}") for k, v in variables],
        umask=procfs.umask(),
        umask_uid=os.geteuid(),
    )


def _autoscale(given: AutoscaleRequest) -> Autoscale:
    return Autoscale(
        min=given.min, max=given.max, target=given.target, idle_after_seconds=given.idle_after
    )


def _inside_upload(working_dir: Path, upload: Path) -> str:
    """A relative folder starts from the upload's top, and an absolute one must be inside it."""
    folder = working_dir
    if str(folder).startswith(("/", "~")):
        folder = Path(os.path.relpath(*(os.path.realpath(full_path(p)) for p in (folder, upload))))
    if ".." in (inside := Path(os.path.normpath(folder))).parts:
        raise InvalidInput(
            f"the job runs in a copy of its upload, and {str(working_dir)!r} is outside that; name "
            "a folder inside it as `working_dir`, or leave that out"
        )
    return "/".join(inside.parts)
