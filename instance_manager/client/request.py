"""A workload as users write it, in flags, keyword arguments or a file."""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from instance_manager.client.shell_syntax import unread_syntax
from instance_manager.common import procfs
from instance_manager.common.amounts import MAX_RESOURCES_PER_PART, parse_resources
from instance_manager.common.errors import InvalidInput
from instance_manager.common.images.reference import parse_image
from instance_manager.common.job_variables import users_variables
from instance_manager.common.paths import full_path
from instance_manager.common.trees.kept_paths import kept_paths
from instance_manager.common.units import parse_milli, parse_moment
from instance_manager.common.workloads.signals import parse_warn_signal
from instance_manager.common.yaml_files import (
    Duration,
    Milli,
    Size,
    StrictModel,
    read_documents,
    validated,
)
from instance_manager.v1.workload_pb2 import (
    Autoscale,
    Dependency,
    Environment,
    Interactive,
    Mount,
    Readiness,
    Resources,
    TerminalSize,
    WarnSignal,
    WorkloadSpec,
)
from instance_manager.v1.workload_service_pb2 import Submission

log = logging.getLogger(__name__)


class Gpus(NamedTuple):
    """A parsed `--gpus` value."""

    whole: int = 0
    share_milli: int = 0
    models: tuple[str, ...] = ()


def parse_gpus(value: object) -> Gpus:
    """From 2, 0.5, H100, H100:8 or A100|H100:2."""
    models, colon, amount = str(value).strip().rpartition(":")
    # A word alone is a model only with a digit in it, so that `all` or `auto` is not waited for.
    if not colon and re.search(r"[^\W\d]", amount) and re.search(r"\d", amount):
        models, amount = amount, "1"
    milli = parse_milli(amount)
    if milli > 1000 and milli % 1000:
        raise InvalidInput(f"{amount} is neither whole GPUs nor a share of one; round it")
    if ":" in models:
        raise InvalidInput(f"{value!r} has several counts; write one, as in 'A100|H100:2'")
    names = tuple(map(str.strip, re.split(r"[|,]", models))) if colon or models else ()
    if not all(names):
        raise InvalidInput(f"{value!r} has an empty model; name it, or give the count alone")
    return Gpus(-(-milli // 1000), milli % 1000, names)


def _words(command: object) -> object:
    """A command on one line is split as a shell would, and refused if it needs more of a shell."""
    if not isinstance(command, str):
        return [os.fspath(w) if isinstance(w, Path) else w for w in _listed(command)]
    if re.search(r"[|&;<>$`\n]", re.sub(r"'[^']*'", "", command.strip())):
        raise InvalidInput("no shell reads the command; write it as [sh, -c, '...'] to use one")
    return shlex.split(command)


def _readiness(value: object) -> Readiness:
    check = str(value).strip()
    if check.lower() != "tcp" and not check.startswith("/"):
        raise InvalidInput("write `tcp`, or an HTTP path such as /health")
    return Readiness(http_path=check if check.startswith("/") else "")


def _comma_separated(value: object) -> object:
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _has_empty_item(value: object) -> bool:
    entries = ("" if entry is None else entry for entry in _listed(value))
    return any(isinstance(e, str) and not all(map(str.strip, e.split(","))) for e in entries)


def _named_values(value: object) -> object:
    """A list of NAME=VALUE as a mapping. A name alone gets None."""
    if not isinstance(value, list | tuple) or not all(isinstance(entry, str) for entry in value):
        return value
    split = (entry.partition("=") for entry in value)
    return {name: text if equals else None for name, equals, text in split}


def _variables(value: object) -> object:
    """A variable without a value takes the one that it has here."""
    given = _named_values(value)
    if not isinstance(given, Mapping):
        raise InvalidInput("write `NAME: VALUE` lines, or a list such as [NAME=VALUE, NAME]")
    if "" in given:
        raise InvalidInput("a variable has no name; write NAME=VALUE")
    for name, text in given.items():
        if text is None and name not in os.environ:
            raise InvalidInput(f"{name[:200]!r} is not set here; export it, or write NAME=VALUE")
    return {name: os.environ[name] if text is None else text for name, text in given.items()}


def _resources(value: object) -> dict[str, int]:
    return parse_resources(value, MAX_RESOURCES_PER_PART)


def _labels(value: object) -> object:
    given = _named_values([value] if isinstance(value, str) else value)
    if not isinstance(given, Mapping) or None in given.values():
        raise InvalidInput("write `NAME: VALUE` lines, or a list such as [NAME=VALUE]")
    return given


class Array(NamedTuple):
    """A parsed `--array` value: the members' indexes, and how many may run at once."""

    indexes: tuple[int, ...] = ()
    limit: int = 0


_MAX_MEMBERS = 10_000
_POSITIVE = r"[1-9]\d{0,8}"
_SPAN = rf"(\d{{1,9}})(?:-(\d{{1,9}})(?::({_POSITIVE}))?)?"


def parse_array(value: object) -> Array:
    """From 0-99, 1,3,5, 0-99:2 or 0-99%8, as in Slurm."""
    text = re.sub(r"\s", "", ",".join(map(str, _listed(value))))
    spans, _, limit = text.partition("%")
    ranges = [range(int(a), int(b or a) + 1, int(c or 1)) for a, b, c in re.findall(_SPAN, spans)]
    if not re.fullmatch(rf"{_SPAN}(,{_SPAN})*(%{_POSITIVE})?", text) or not all(ranges):
        raise InvalidInput(
            f"{value!r} is not an array of up to {_MAX_MEMBERS:,}; write 0-99, 1,3,5 or 0-99%8"
        )
    if sum(map(len, ranges)) > _MAX_MEMBERS:
        raise InvalidInput(f"an array may have at most {_MAX_MEMBERS:,} members; split it")
    return Array(tuple(sorted(set().union(*ranges))), int(limit or 0))


def _references(value: object) -> list[str]:
    ids = (getattr(entry, "id", entry) for entry in _listed(value))
    return [word.strip() for entry in ids for word in str(entry).split(",") if word.strip()]


def _names(value: object) -> list[str]:
    return [name.strip() for entry in _listed(value) for name in str(entry).split(",")]


def _kept_paths(value: object) -> list[str]:
    return kept_paths("" if entry is None else str(entry) for entry in _listed(value))


def _image(text: str) -> str:
    parse_image(text)
    return text


def _mounts(value: object) -> tuple[Mount, ...]:
    return tuple(_mount(str(entry)) for entry in _listed(value))


def _mount(text: str) -> Mount:
    """From SOURCE[:TARGET][:ro]. A relative source starts from the current folder."""
    if not (parts := re.fullmatch(r"([^:]+)(?::(/[^:]*))?(?::(ro|rw))?", text)):
        raise InvalidInput(
            f"{text[:200]!r} is not a mount; write SOURCE[:TARGET][:ro], with an absolute TARGET"
        )
    source = os.path.normpath(full_path(Path(parts[1])))
    target = os.path.normpath(parts[2] or source)
    return Mount(source=source, target=target, read_only=parts[3] == "ro")


def _folder(value: object) -> object:
    if "\0" in str(value):
        raise InvalidInput("a folder's name cannot hold a NUL character")
    return value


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


_Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
_References = Annotated[tuple[str, ...], BeforeValidator(_references)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
# A spec cannot tell a 0 that was typed from one that was left out, for the server to fill in.
_MAY_HAVE_DEFAULTS = ("cpus", "memory", "time", "gpu_indexes", "rendezvous_port")


class AutoscaleRequest(StrictModel):
    """The keys under `autoscale`."""

    min: _Count = 1
    max: _Count
    target: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    idle_after: Duration | None = None

    def to_message(self) -> Autoscale:
        return Autoscale(
            min=self.min, max=self.max, target=self.target, idle_after_seconds=self.idle_after
        )


class WorkloadRequest(StrictModel):
    """One workload as a user writes it. The keys are the flags' names in snake case."""

    kind: Annotated[Literal["job", "service"], BeforeValidator(lambda v: str(v).lower())] = "job"
    name: str = ""
    command: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    gpus: Annotated[Gpus, PlainValidator(parse_gpus)] = Gpus()
    gpu_memory: Size = 0
    min_gpu_memory: Size = 0
    gpu_uuids: Annotated[tuple[str, ...], BeforeValidator(_comma_separated)] = ()
    mix_gpu_models: bool = False
    layers: _Count = 0
    min_gpu_layers: _Count | None = None
    cpus: Milli = 0
    memory: Size = 0
    resources: Annotated[Mapping[str, int], BeforeValidator(_resources)] = {}
    nodes: Annotated[_Count, Field(ge=1)] = 1
    exclusive: bool = False
    lead_only: bool = False
    replicas: _Count | None = None
    min_replicas: _Count = 0
    max_replicas_per_node: _Count = 0
    pool: str = ""
    node_labels: Mapping[str, str] = {}
    node: Annotated[_Names, Field(min_length=1)] = ()
    exclude: _Names = ()
    artifact: str = ""
    draft_artifact: str = ""
    time: Duration = 0
    warn_signal: Annotated[WarnSignal | None, PlainValidator(parse_warn_signal)] = None
    grace: Duration | None = None
    retries: _Count = 0
    priority: Annotated[int, Field(gt=-(2**31), lt=2**31)] = 0
    project: str = ""
    labels: Annotated[Mapping[str, str], BeforeValidator(_labels)] = {}
    preemptible: bool = False
    hold: bool = False
    start: Annotated[float, BeforeValidator(lambda value: parse_moment(str(value)))] = 0
    after: _References = ()
    after_any: _References = ()
    after_failure: _References = ()
    singleton: bool = False
    array: Annotated[Array, PlainValidator(parse_array)] = Array()
    wait_for_nodes: bool = False
    strategy: str = ""
    port: bool = False
    readiness: Annotated[Readiness | None, PlainValidator(_readiness)] = None
    serves: _Names = ()
    callers: _Names = ()
    public: bool = False
    drain_timeout: Duration | None = None
    autoscale: AutoscaleRequest | None = None
    gpu_indexes: bool = False
    rendezvous_port: bool = False
    job_token: bool = False
    image: Annotated[str, AfterValidator(_image)] = ""
    mount: Annotated[tuple[Mount, ...], PlainValidator(_mounts)] = ()
    upload: Annotated[Path | None, BeforeValidator(_folder)] = None
    keep: Annotated[tuple[str, ...], BeforeValidator(_kept_paths)] = ()
    interactive: bool = False
    tty: bool = False
    detach_timeout: Duration = 3600
    working_dir: Path | None = None
    output: Path | None = None
    error: Path | None = None
    truncate: bool = False
    env: Annotated[Mapping[str, str], BeforeValidator(_variables)] = {}
    inherit_env: bool = True

    @model_validator(mode="before")
    @classmethod
    def _check_lists(cls, content: Any) -> Any:
        """An empty item would be dropped, and the workload would run without what it stood for."""
        for key, value in content.items() if isinstance(content, dict) else ():
            field = cls.model_fields.get(key)
            is_list = field and field.annotation == tuple[str, ...] and key != "command"
            if is_list and value and _has_empty_item(value):
                raise ValueError(f"{key!r} has an empty item; give it a value or remove it")
        return content

    def to_submission(self) -> Submission:
        declined = [
            k for k in _MAY_HAVE_DEFAULTS if k in self.model_fields_set and not getattr(self, k)
        ]
        try:
            return Submission(
                spec=self._spec(), environment=self._environment(), declined_defaults=declined
            )
        except InvalidInput:
            raise
        except UnicodeError:
            raise InvalidInput(
                "the command, its folder, a name or a variable is not UTF-8; rename it"
            ) from None
        except ValueError:
            raise InvalidInput("an amount is too large; check its unit") from None

    def _spec(self) -> WorkloadSpec:
        return WorkloadSpec(
            kind=WorkloadSpec.Kind.Value(self.kind.upper()),
            name=self.name,
            command=self.command,
            resources=Resources(
                cpu_milli=self.cpus,
                memory_bytes=self.memory,
                gpus=self.gpus.whole,
                gpu_share_milli=self.gpus.share_milli,
                gpu_memory_bytes=self.gpu_memory,
                min_gpu_memory_bytes=self.min_gpu_memory,
                gpu_models=self.gpus.models,
                gpu_uuids=self.gpu_uuids,
                mix_gpu_models=self.mix_gpu_models,
                named_resources={name: n for name, n in self.resources.items() if n},
            ),
            replicas=self.replicas,
            min_replicas=self.min_replicas,
            nodes=self.nodes,
            exclusive=self.exclusive,
            lead_only=self.lead_only,
            priority=self.priority,
            project=self.project,
            labels=self.labels,
            time_limit_seconds=self.time,
            grace_seconds=self.grace,
            strategy=self.strategy,
            retries=self.retries,
            node_labels=self.node_labels,
            pool=self.pool,
            node_names=self.node,
            excluded_nodes=self.exclude,
            max_replicas_per_node=self.max_replicas_per_node,
            artifact=self.artifact,
            draft_artifact=self.draft_artifact,
            preemptible=self.preemptible,
            hold=self.hold,
            start_at=self.start,
            dependencies=[
                *(Dependency(workload=name) for name in self.after),
                *(Dependency(workload=name, any_end=True) for name in self.after_any),
                *(Dependency(workload=name, failure=True) for name in self.after_failure),
            ],
            singleton=self.singleton,
            array=self.array.indexes,
            array_limit=self.array.limit,
            wait_for_nodes=self.wait_for_nodes,
            port=self.port,
            readiness=self.readiness,
            serves=self.serves,
            callers=self.callers,
            public=self.public,
            drain_seconds=self.drain_timeout,
            autoscale=self.autoscale.to_message() if self.autoscale else None,
            gpu_indexes=self.gpu_indexes,
            rendezvous_port=self.rendezvous_port,
            job_token=self.job_token,
            image=self.image,
            mounts=self.mount,
            # `store_uploads` puts the snapshot's id in place of the folder.
            upload=str(full_path(self.upload)) if self.upload else "",
            output=str(self.output or ""),
            error=str(self.error or ""),
            truncate=self.truncate,
            warn_signal=self.warn_signal,
            keep=self.keep,
            interactive=self._interactive(),
            layers=self.layers,
            min_gpu_layers=self.min_gpu_layers,
        )

    def _interactive(self) -> Interactive | None:
        if not (self.interactive or self.tty):
            if "detach_timeout" in self.model_fields_set:
                raise InvalidInput("only a job with -i or -t can be detached; set one of them")
            return None
        columns, rows = (min(side, 65_535) for side in shutil.get_terminal_size())
        return Interactive(
            stdin=self.interactive,
            tty=self.tty,
            size=TerminalSize(rows=rows, columns=columns) if self.tty else None,
            detach_seconds=self.detach_timeout,
        )

    def _environment(self) -> Environment:
        variables = users_variables(dict(os.environ)).items() if self.inherit_env else ()
        if self.upload:
            folder = _inside_upload(self.working_dir or Path(), self.upload)
        else:
            folder = str(full_path(self.working_dir or Path()))
        terminal = {"TERM": os.environ.get("TERM") or "xterm"} if self.tty else {}
        return Environment(
            working_dir=folder,
            working_dir_required=bool(folder and self.working_dir),
            variables={**terminal, **self.env},
            inherited=[os.fsencode(f"{k}={v}") for k, v in variables],
            umask=procfs.umask(),
            umask_uid=os.geteuid(),
        )


def submission_of(content: object, source: str = "") -> Submission:
    return validated(WorkloadRequest, content, source).to_submission()


def submission_for(command: object, options: Mapping[str, object]) -> Submission:
    """From a caller's arguments. A list of words is taken to be just what the caller meant."""
    submission = submission_of({"command": command, **options})
    for warning in unread_syntax(command) if isinstance(command, str) else ():
        log.warning("%s", warning)
    return submission


_MERGED_KEYS = {"env", "node_labels", "labels", "resources"}
_MAX_WARNINGS = 5  # A generated file may repeat one mistake thousands of times.


def _overridden(entry: Any, overrides: Mapping[str, Any]) -> Any:
    """A variable, a label or a resource replaces the file's of that name, and leaves the others."""
    if not isinstance(entry, dict):
        return entry
    merged = entry | dict(overrides)
    for key in entry.keys() & overrides.keys() & _MERGED_KEYS:
        read = {"resources": _resources, "labels": _labels}.get(key, _named_values)
        old, new = read(entry[key]), read(overrides[key])
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            merged[key] = {**old, **new}
    return merged


def _beside(file: Path, entry: Any) -> Any:
    """A file's `upload` starts from the file's folder. A pipe has none, so this one serves."""
    folder = entry.get("upload") if isinstance(entry, dict) else None
    if not isinstance(folder, str) or not folder.strip() or folder.startswith("~"):
        return entry
    is_pipe = not file.is_file() or str(file.parent) in ("/dev", "/dev/fd")
    return entry if is_pipe else entry | {"upload": str(file.parent / folder)}


def submissions_in(path: Path, overrides: Mapping[str, Any] | None = None) -> list[Submission]:
    """Each document holds one workload or a list of them."""
    overrides = overrides or {}
    entries = [entry for document in read_documents(path) for entry in _listed(document)]
    if not entries:
        raise InvalidInput(f"{path} holds no workload; it needs at least a `command`")
    submissions, warnings = [], []
    for position, entry in enumerate(entries, 1):
        source = f"{path}, workload {position}" if len(entries) > 1 else str(path)
        submissions.append(submission_of(_overridden(_beside(path, entry), overrides), source))
        command = None if "command" in overrides else entry.get("command")
        found = unread_syntax(command, _named_values(entry.get("env")))
        warnings += [f"{source}: {warning}" for warning in found]
    for warning in warnings[:_MAX_WARNINGS]:
        log.warning("%s", warning)
    return submissions
