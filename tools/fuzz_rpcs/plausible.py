"""Requests that are likely to be accepted, made from the messages' descriptors."""

import time
from collections import defaultdict

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass

from instance_manager.common.capabilities import AGENT_CAPABILITIES, CONTAINERS
from instance_manager.v1.file_service_pb2 import PutChunksRequest, TreeRequest
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.workload_pb2 import Signal, WorkloadSpec
from tests.support.trees import tree_of
from tests.support.world import inventory
from tools.fuzz_rpcs.hostile import is_map, is_repeated

TARGET = "target"  # the node that the fuzzer may cordon, drain, reserve and remove
# The stand-in agent resolves no image's tag.
CAPABILITIES = sorted(AGENT_CAPABILITIES.keys() - {CONTAINERS})
# By a field's name: how often it is set, and to what. A text in angle brackets stands for one of
# the things of that kind that the run has made. Any other field is seldom set, to a small value.
USUAL = {
    "workload": (1, ["<workload>"]),
    "command": (1, ["obey", "linger", "exit"]),
    "name": (0.6, ["a", "b", "c"]),
    "token": (1, ["<token>"]),
    "key_id": (1, ["<key>"]),
    "role": (1, [1, 2, 3, 4, 5, 6]),
    "gateway_id": (1, ["a", "b"]),
    "url": (0.5, ["http://a"]),
    "node": (1, [TARGET]),
    "uuid": (1, [f"{TARGET}-0", f"{TARGET}-1"]),
    "id": (1, ["<reservation>"]),
    "attempt_id": (0.9, ["<attempt>"]),
    "user": (1, ["a", "fuzzer"]),
    "duration_seconds": (1, [5, 3600]),
    "instance_id": (1, [f"i-{n}" for n in range(20)]),
    "new_instance_status": (1, [Instance.QUEUED, Instance.QUEUED, Instance.TERMINATED]),
    "expected_version": (1, [-1]),
    "upsert": (1, [True]),
    "pool": (0.1, ["default"]),
    "strategy": (0.2, ["pack", "spread"]),
    "gpu_models": (0.1, ["H100"]),
    "replicas": (0.4, [1, 2, 3]),
    "state": (1, [0, 1, 2, 2]),
    "log_tail": (0.7, [b"done\n", bytes(20_000)]),
    "grace_seconds": (0.5, [0, 10**9]),
    "preemptible": (0.3, [True]),
    "priority": (0.3, [-5, -1, 0]),
    "update_services": (0.9, [True]),
    "force": (0.3, [True]),
    "held": (0.5, [True, False]),
    "hold": (0.2, [True]),
    "tree_id": (1, ["<tree>"]),
    "upload": (0.05, ["<tree>"]),
    "keep": (0.05, ["out"]),
    "workload_id": (1, ["<job>"]),
    "page_token": (0.1, ["1:1"]),
}
# Where a field of one message wants other values than its namesakes do.
SPECIAL = {
    "gim.v1.LeaseRequest.workload": ["<lease>"],
    "gim.v1.ScaleWorkloadRequest.workload": ["<service>"],
    "gim.v1.RestartWorkloadRequest.workload": ["<service>"],
    "gim.v1.RollBackWorkloadRequest.workload": ["<updated>"],
    "gim.v1.ResubmitRequest.workload": ["<finished>", "<workload>"],
    "gim.v1.RequeueWorkloadRequest.workload": ["<running>"],
    "gim.v1.SendSignalRequest.workload": ["<running>"],
}
USUAL_MESSAGES = {"spec", "submissions", "resources", "updates", "attempts", "exit", "gpus"}
USUAL_MESSAGES |= {"services", "signal", "pieces"}
SELDOM = 0.04
TREE, (CHUNK,) = tree_of(b"content")


class Plausible:
    """Makes mostly valid messages, which refer to what earlier calls have made."""

    def __init__(self, rng):
        self._rng = rng
        self.made = defaultdict(list)  # by kind: the ids, oldest first

    def message(self, descriptor):
        message, rng = GetMessageClass(descriptor)(), self._rng
        # A message that has many fields would otherwise seldom be valid.
        seldom = min(SELDOM, 0.4 / (len(descriptor.fields) or 1))
        for field in descriptor.fields:
            is_usual = field.name in USUAL_MESSAGES
            chance = USUAL.get(field.name, (1 if is_usual else seldom,))[0]
            if rng.random() < (0.3 if field.name in ("dry_run", "environment") else chance):
                self._fill(message, field)
        if isinstance(message, TreeRequest):
            message.tree.CopyFrom(TREE)
        elif isinstance(message, PutChunksRequest):
            message.chunk, message.sha256 = CHUNK, TREE.chunks[0].sha256
        elif isinstance(message, Signal):
            message.name = rng.choice(("HUP", "USR1"))
        elif isinstance(message, WorkloadSpec):
            self._choose_kind(message)
        return message

    def inventory(self, name):
        offered = inventory(name, self._rng.choice((2, 4, 8)), capabilities=CAPABILITIES)
        if self._rng.random() < 0.2:
            offered.gpus[0].fault.id = str(self._rng.random())
        return offered

    def _fill(self, message, field):
        value, count = getattr(message, field.name), self._rng.choice((1, 1, 2))
        if is_map(field):
            entry = self._value(entry_field := field.message_type.fields_by_name["value"])
            if entry_field.message_type:
                value[["a", *self.made["service"]][-1]].CopyFrom(entry)
            else:
                value["a"] = entry
        elif is_repeated(message, field):
            value.extend(self._value(field) for _ in range(count))
        elif field.message_type:
            value.CopyFrom(self._value(field))
        else:
            setattr(message, field.name, self._value(field))

    def _value(self, field):
        rng = self._rng
        if field.message_type:
            return self.message(field.message_type)
        if field.name in USUAL:
            value = rng.choice(SPECIAL.get(field.full_name, USUAL[field.name][1]))
            is_made = isinstance(value, str) and value.startswith("<")
            return rng.choice(self.made[value.strip("<>")][-4:] or ["a"]) if is_made else value
        if field.enum_type:
            return rng.choice(list(field.enum_type.values_by_number))
        if field.name.endswith("_at"):
            return time.time()
        by_type = {Field.TYPE_STRING: "a", Field.TYPE_BYTES: b"A=b", Field.TYPE_BOOL: True}
        return by_type.get(field.type, rng.choice((1, 1, 2)))

    def _choose_kind(self, spec):
        kinds = (WorkloadSpec.JOB, WorkloadSpec.SERVICE, WorkloadSpec.LEASE)
        (spec.kind,) = self._rng.choices(kinds, (5, 3, 2))
        if spec.kind == WorkloadSpec.SERVICE:
            spec.name, spec.hold = spec.name or "a", False
            if self._rng.random() < 0.5:
                spec.port = True
                spec.serves.append(self._rng.choice(("m", "n")))
        elif spec.kind == WorkloadSpec.LEASE:
            spec.ClearField("command")
            spec.ClearField("replicas")
