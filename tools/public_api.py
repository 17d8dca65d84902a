"""List what gim promises to keep, one fact to a line, and add any new ones to the pinned list.

It never removes a line: one that no longer holds is a break, and the tests say so.
"""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import typer.main
from google.protobuf import descriptor_pb2

import instance_manager
import storage
from instance_manager import v1
from instance_manager.cli.main import app
from instance_manager.client.request.fields import WorkloadRequest
from instance_manager.scheduler.plan import Decision, PlacedPart, Placement, Plan
from instance_manager.server.config.defaults import DefaultsSection
from instance_manager.server.config.pools import LimitsSection, PoolSection, TimeoutsSection
from instance_manager.server.config.queue import QueueSection
from instance_manager.server.config.schema import Config

PINNED = Path(__file__).resolve().parent.parent / "tests/public_api.txt"
# Scheduler.plan returns these, and no program needs to make one.
_RESULTS = {
    Plan: ("decisions", "problems"),
    Decision: ("workload_id", "place", "stop"),
    Placement: ("replica_index", "parts"),
    PlacedPart: ("node", "gpus"),
}
_FILES = {
    "config": Config,
    "config pools": PoolSection,
    "config limits": LimitsSection,
    "config timeouts": TimeoutsSection,
    "config queue": QueueSection,
    "config defaults": DefaultsSection,
}
# The library hands these out, so how they are made is its own affair.
_NOT_MADE_BY_USERS = {
    "AsyncLease",
    "WatchUpdate",
    "WorkloadOptions",
    "Candidate",
    "Candidates",
    "Lease",
    "Snapshot",
    "Storage",
}


def _signature(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in starred]
    yield f"{name}({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind in starred:
            yield f"{name} takes {parameter.replace(annotation=parameter.empty)}"
        elif parameter.name not in required:
            plain = isinstance(parameter.default, str | int | float | tuple | None)
            at = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
            yield f"{name} takes {parameter.name}={parameter.default if plain else ...!r}{at}"


def _class(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
        return
    if kind.__name__ not in _NOT_MADE_BY_USERS:
        yield from _signature(name, kind)
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = (base for base in kind.__mro__ if base.__module__.startswith(("instance_", "gim_")))
    members = {key: value for base in reversed(list(own)) for key, value in vars(base).items()}
    for key in {*fields, *members}:
        if key in ("__aenter__", "__enter__", "__len__"):
            yield f"{name}.{key}"
        elif inspect.isfunction(members.get(key)) and not key.startswith("_"):
            yield from _signature(f"{name}.{key}", members[key])
        elif not key.startswith("_"):
            yield f"{name}.{key}"


def _python():
    backup = importlib.import_module("storage.backup")
    names = [(storage, storage.__all__), (backup, ("restore_backup", "write_backup"))]
    for module, exported in (*names, (instance_manager, instance_manager.__all__)):
        for name in exported:
            path, value = f"{module.__name__.removeprefix('gim_')}.{name}", getattr(module, name)
            yield path
            # Messages are listed from proto/, and what both packages export is described once.
            if hasattr(value, "DESCRIPTOR") or (
                module is instance_manager and name in storage.__all__
            ):
                continue
            if inspect.isclass(value):
                yield from _class(path, value)
            elif inspect.isfunction(value):
                yield from _signature(path, value)
    yield from (
        f"{k.__name__}.{f}" for k, fields in _RESULTS.items() for f in fields if hasattr(k, f)
    )


def commands(command=None, path="gim"):
    command = command or typer.main.get_command(app)
    yield path, command
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{path} {name}")


def _command_line():
    for path, command in commands():
        required = [
            p.opts[-1].upper() if p.opts[-1][0] != "-" else p.opts[-1]
            for p in command.params
            if p.required
        ]
        yield " ".join([path, *required])
        # An argument that has become optional can still be given.
        if optional := [p for p in command.params if not p.required and p.opts[-1][0] != "-"]:
            yield " ".join([path, *required, *(p.opts[-1].upper() for p in optional)])
        for parameter in (p for p in command.params if not (p.required or p.hidden)):
            value = "" if getattr(parameter, "is_flag", True) else " VALUE"
            yield from (
                f"{path} [{flag}{value}]" for flag in parameter.opts + parameter.secondary_opts
            )
    yield from (f"workload key {key}" for key in WorkloadRequest._fields)
    for file, model in _FILES.items():
        yield from (f"{file} key {key}" for key in model.model_fields)


def _declared(scope, holder):
    field_kinds = descriptor_pb2.FieldDescriptorProto
    for enum in holder.enum_type:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in holder.nested_type if hasattr(holder, "nested_type") else holder.message_type:
        yield f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name.lstrip(".") or field_kinds.Type.Name(field.type)[5:].lower()
            label = "repeated " * (field.label == field.LABEL_REPEATED)
            label += "optional " * field.proto3_optional
            yield f"{scope}.{message.name}.{field.name} = {field.number}: {label}{kind}"
        yield from _declared(f"{scope}.{message.name}", message)


def _protos():
    for name in (m.name for m in pkgutil.iter_modules(v1.__path__) if m.name.endswith("_pb2")):
        file = descriptor_pb2.FileDescriptorProto()
        importlib.import_module(f"{v1.__name__}.{name}").DESCRIPTOR.CopyToProto(file)
        yield from _declared(file.package, file)
        for service in file.service:
            for rpc in service.method:
                ends = (
                    (rpc.client_streaming, rpc.input_type),
                    (rpc.server_streaming, rpc.output_type),
                )
                given, returned = ("stream " * streams + kind[1:] for streams, kind in ends)
                yield f"{file.package}.{service.name}.{rpc.name}({given}): {returned}"


def offered():
    return {*_python(), *_command_line(), *_protos()}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | offered())))
