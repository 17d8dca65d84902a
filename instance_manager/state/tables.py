"""The store's tables. These names and their records are the stored format."""

from dataclasses import dataclass
from typing import Final, Generic, NamedTuple, TypeVar

from google.protobuf.message import Message

from gim_storage import ABSENT, EntryAt, Storage, Write
from instance_manager.v1.cluster_pb2 import Cluster, Event, LogTail, Servers, Token
from instance_manager.v1.gateway_service_pb2 import Gateway
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.ledger_pb2 import Charge, LedgerPage, UsageAccount
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.pool_pb2 import Scaling
from instance_manager.v1.queue_pb2 import Reservation, WorkloadIds
from instance_manager.v1.request_mix_pb2 import RequestMix
from instance_manager.v1.workload_pb2 import Environment, Workload

M = TypeVar("M", bound=Message)
V = TypeVar("V")

# Reasons and errors are cut to this many characters before they are stored.
MAX_TEXT: Final = 500

# This skips a named tuple's own constructor, which is slow for code that runs for every record.
_new: Final = tuple.__new__


class Record(NamedTuple, Generic[V]):
    """A decoded value, with the store's version at which it was last written."""

    value: V
    version: int


def version_of(record: Record[V] | None) -> int:
    return ABSENT if record is None else record.version


def copy_of(message: M) -> M:
    """A draft to edit. Messages in a snapshot are shared, and are never changed in place."""
    draft = type(message)()
    draft.CopyFrom(message)
    return draft


@dataclass(frozen=True)
class Table(Generic[V]):
    """One table of the store, with the type of its values. It builds writes and conditions."""

    name: str

    def encode(self, value: V) -> bytes | str:
        raise NotImplementedError

    def decode(self, stored: bytes | str, version: int) -> Record[V]:
        raise NotImplementedError

    def put(self, key: str, value: V) -> Write:
        return _new(Write, (self.name, key, self.encode(value)))

    def delete(self, key: str) -> Write:
        return Write(self.name, key, None)

    def at(self, key: str, version: int) -> EntryAt:
        return EntryAt(self.name, key, version)

    def get(self, storage: Storage, key: str) -> Record[V] | None:
        entry = storage.get(self.name, [key])[0].get(key)
        return None if entry is None else self.decode(*entry)


class TextTable(Table[str]):
    """A table whose values are text."""

    def encode(self, value: str) -> str:
        return value

    def decode(self, stored: bytes | str, version: int) -> Record[str]:
        return Record(str(stored), version)


@dataclass(frozen=True)
class MessageTable(Table[M]):
    """A table whose values are protobuf messages of one type."""

    message: type[M]

    def encode(self, value: M) -> bytes:
        return value.SerializeToString()

    def decode(self, stored: bytes | str, version: int) -> Record[M]:
        return _new(Record, (self.message.FromString(stored), version))  # type: ignore[arg-type]


class InstanceTable(MessageTable[Instance]):
    """One cluster's instances. As in Ray, the `version` field is stored as 0, and is filled from
    the entry's version when it is read."""

    def __init__(self, cluster_id: str) -> None:
        super().__init__(f"instance_table@{cluster_id}", Instance)

    def encode(self, value: Instance) -> bytes:
        if value.version:
            value = copy_of(value)
            value.version = 0
        return value.SerializeToString()

    def decode(self, stored: bytes | str, version: int) -> Record[Instance]:
        instance = Instance.FromString(stored)  # type: ignore[arg-type]
        instance.version = version
        return Record(instance, version)


# Live records, which snapshots carry.
WORKLOADS: Final = MessageTable("workloads", Workload)
SERVICE_NAMES: Final = TextTable("service_names")  # name -> the live service's id
NODES: Final = MessageTable("nodes", Node)
TOKENS: Final = MessageTable("tokens", Token)
GATEWAYS: Final = MessageTable("gateways", Gateway)
SCALING: Final = MessageTable("scaling", Scaling)
SCALING_KEY: Final = "fleet"
RESERVATIONS: Final = MessageTable("reservations", Reservation)
USAGE: Final = MessageTable("usage", UsageAccount)  # by user and project
CHARGES: Final = MessageTable("charges", Charge)  # by attempt, until they are added to USAGE
# By node. Every commit that adds a claim to a node, or changes what it offers, compares and
# rewrites its guard. The value lists the workloads that may hold claims there. An account with a
# quota has a guard too, under a key with a space in it, which no node's name has.
GUARDS: Final = TextTable("guards")
REQUEST_MIX: Final = MessageTable("request_mix", RequestMix)
MIX_KEY: Final = "current"  # its only entry

# Records that are read by key.
CLUSTER: Final = MessageTable("cluster", Cluster)
LEADER: Final = TextTable("leader")
TERM_KEY: Final = "term"  # who leads
BEAT_KEY: Final = "beat"  # its version shows that the leader is alive
# Earlier releases, which keep no ledger, write an empty beat.
BEAT: Final = LEADER.put(BEAT_KEY, "ledger")
SERVERS: Final = MessageTable("servers", Servers)
SERVERS_KEY: Final = "all"
EVENTS: Final = MessageTable("events", Event)
ARRIVALS: Final = MessageTable("arrivals", RequestMix)  # what the next mix is made from
COUNTERS: Final = TextTable("counters")
FINISHED: Final = MessageTable("finished_workloads", Workload)
ENVIRONMENTS: Final = MessageTable("environments", Environment)
IMAGE_PINS: Final = TextTable("image_pins")  # an environment's key -> its image's digest
LOG_TAILS: Final = MessageTable("log_tails", LogTail)
MODEL_NAMES: Final = TextTable("model_names")  # model -> the id of the live service that serves it
OWN_NAMES: Final = TextTable("own_names")  # owner and name -> the latest workload's id
ARRAYS: Final = MessageTable("arrays", WorkloadIds)
RESUBMITS: Final = TextTable("resubmits")  # a finished workload's id -> that of its next run
SUBMIT_KEYS: Final = MessageTable("submit_keys", WorkloadIds)  # by owner and key
REMOVED_NODES: Final = TextTable("removed_nodes")  # by name and key, which may not join again
GPU_OWNERS: Final = TextTable("gpu_owners")  # UUID -> the node that last offered it

# The ledger. Snapshots leave it out.
LEDGER_INBOX: Final = MessageTable("ledger_inbox", LedgerPage)
LEDGER_PAGES: Final = MessageTable("ledger_pages", LedgerPage)
LEDGER_INDEX: Final = TextTable("ledger_index")  # the keys of LEDGER_PAGES -> how detailed each is
LEDGER_GAPS: Final = TextTable("ledger_gaps")  # a cause -> the time before which usage is missing

# The hours that have a `finished_in` table. The first release wrote none of these keys, so they add
# to the range of hours that the counter `oldest_finished_hour` begins.
FINISHED_HOURS: Final = TextTable("finished_hours")

HOUR_SECONDS: Final = 3_600


def finished_in(hour: int) -> TextTable:
    """The ids of the workloads that joined FINISHED in that hour, each with owner/project."""
    return TextTable(f"finished_in@{hour}")


def environment_key(workload_id: str, revision: int) -> str:
    return f"{workload_id}/{revision}"


def log_tail_key(workload_id: str, replica_index: int, part: int) -> str:
    return f"{workload_id}/{replica_index}/{part}"


def own_name_key(owner: str, name: str) -> str:
    return f"{owner}/{name}"
