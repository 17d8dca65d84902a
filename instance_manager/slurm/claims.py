"""From Slurm's resource options to what a workload claims, which is the same on each node."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from instance_manager import InvalidInput
from instance_manager.slurm import hostlist, units
from instance_manager.slurm.options import honoured

if TYPE_CHECKING:
    from instance_manager import Client

OPTIONS: Final = [
    *honoured("N|nodes=", "a range takes as many as are idle at submit"),
    *honoured("n|ntasks= ntasks-per-node= tasks-per-node=", "tasks must divide among the nodes"),
    *honoured("ntasks-per-gpu= c|cpus-per-task= cpus-per-gpu= mincpus="),
    *honoured("G|gpus=", "a total, which must divide among the nodes"),
    *honoured("gpus-per-node= gpus-per-task="),
    *honoured("gres=", "GPUs, or resources that agents declare"),
    *honoured("mem=", "0 is all the memory of the smallest node that fits"),
    *honoured("mem-per-cpu= mem-per-gpu= O|overcommit use-min-nodes"),
    *honoured("exclusive[=]", "whole nodes; =user and =mcs are refused"),
    *honoured("w|nodelist= x|exclude="),
    *honoured("p|partition=", "a pool; of several, sbatch takes the one that can start it first"),
    *honoured("C|constraint=", "node labels, joined by &: NAME=VALUE, or NAME for NAME=true"),
    *honoured("wait-for-nodes", "gim's own: queue the job even if no node could hold it yet"),
]
MEMORY_OPTIONS: Final = ("mem", "mem-per-cpu", "mem-per-gpu")
_MAX_NODES: Final = 2_000


class NodeOffer(NamedTuple):
    """What one node that the job may use has in all."""

    cpus: int
    memory_mib: int
    gpus: int
    is_idle: bool = True


class Claim(NamedTuple):
    """A job's share of the fleet. Amounts are for each node."""

    nodes: int
    tasks: int
    cpus: int
    # 0 leaves it to the site's default.
    memory_mib: int
    gpus: int
    gpu_model: str
    resources: Mapping[str, int]
    exclusive: bool
    # With `exclusive`: the CPUs of the smallest node that fits. The amounts above are the least.
    whole_cpus: int = 0

    def keywords(self) -> dict[str, Any]:
        """For `Client.submit`."""
        model = f"{self.gpu_model}:" if self.gpu_model else ""
        return {
            "nodes": self.nodes,
            "cpus": self.cpus,
            "memory": f"{self.memory_mib}MiB" if self.memory_mib else None,
            "gpus": f"{model}{self.gpus}" if self.gpus else None,
            "resources": self.resources or None,
            "exclusive": self.exclusive or None,
            "gpu_indexes": True,
        }


# Gives the sizes of the nodes that have this model of GPU, or of all for "". It is called only
# where the answer depends on it.
Sizes = Callable[[str], Sequence[NodeOffer]]


def placement(options: Mapping[str, str]) -> dict[str, Any]:
    """The keywords of `Client.submit` that say which nodes will do."""
    pool, constraint = options.get("partition", ""), options.get("constraint", "")
    if "," in pool:
        raise InvalidInput("--partition takes one pool; name one, or leave it out to use any")
    if re.search(r"[|*\[\]()!]", constraint):
        raise InvalidInput(
            f"--constraint={constraint} is not supported; join node labels with &, or name a "
            "model of GPU in --gres"
        )
    features = (each.partition("=") for each in re.findall(r"[^&,]+", constraint))
    return {
        "pool": pool or None,
        "node_labels": {name: value or "true" for name, _, value in features} or None,
        "node": _node_names(options, "nodelist") or None,
        "exclude": _node_names(options, "exclude") or None,
        "wait_for_nodes": "wait-for-nodes" in options or None,
    }


def sizes_in(client: "Client", options: Mapping[str, str]) -> Sizes:
    """The sizes of the fleet's nodes that these options allow."""
    wanted = placement(options)

    @functools.cache
    def sizes(model: str) -> list[NodeOffer]:
        found, words = [], _words(model)
        for status in client.nodes():
            node, has = status.node, status.node.inventory
            if (
                node.state != node.LOST
                and wanted["pool"] in (None, has.pool or "default")
                and (wanted["node_labels"] or {}).items() <= dict(has.labels).items()
                and node.name in (wanted["node"] or [node.name])
                and node.name not in (wanted["exclude"] or ())
            ):
                is_idle = node.state == node.READY and not (node.cordoned or status.holders)
                size = NodeOffer(
                    has.cpu_milli // 1000, has.memory_bytes >> 20, len(has.gpus), is_idle
                )
                found.append((size, any(words <= _words(gpu.model) for gpu in has.gpus)))
        # The server knows more spellings of a model. For one of those, any node's size may count.
        return [size for size, matches in found if model and matches] or [size for size, _ in found]

    return sizes


def _words(model: str) -> set[str]:
    return set(re.findall("[a-z]+|[0-9]+", model.lower()))


def _node_names(options: Mapping[str, str], option: str) -> list[str]:
    text = options.get(option, "")
    if "/" in text:
        text = hostlist.read(text)
    return list(dict.fromkeys(hostlist.expand(text)))


class _Request:
    """The resource options as numbers. 0 stands for one that was not given."""

    def __init__(self, options: Mapping[str, str]) -> None:
        def number(name: str) -> int:
            return units.count(options[name], name) if name in options else 0

        self.tasks = number("ntasks")
        self.tasks_per_node = number("ntasks-per-node") or number("tasks-per-node")
        self.tasks_per_gpu, self.min_cpus = number("ntasks-per-gpu"), number("mincpus")
        self.cpus_per_task, self.cpus_per_gpu = number("cpus-per-task"), number("cpus-per-gpu")
        self.overcommit = "overcommit" in options
        self.memory = {n: units.mebibytes(options[n], n) for n in MEMORY_OPTIONS if n in options}
        self.models: set[str] = set()
        self.resources: dict[str, int] = {}
        self.gpus, self.gpus_per_task, per_node = (
            self._gpus(options[name], name) if name in options else 0
            for name in ("gpus", "gpus-per-task", "gpus-per-node")
        )
        in_gres = self._gres(options.get("gres", ""))
        self.gpus_per_node = in_gres or per_node
        if len(self.models) > 1:
            raise InvalidInput("a job can have one model of GPU; name only one")
        self.model = next(iter(self.models), "")
        if len(self.memory) > 1:
            raise InvalidInput("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
        if self.cpus_per_task and self.cpus_per_gpu:
            raise InvalidInput("--cpus-per-gpu is mutually exclusive with --cpus-per-task")
        if self.tasks_per_gpu and (self.gpus_per_task or self.tasks_per_node):
            raise InvalidInput(
                "--ntasks-per-gpu is mutually exclusive with --gpus-per-task and --ntasks-per-node"
            )
        if self.gpus and self.gpus_per_task and not self.tasks:
            self.tasks = _share(self.gpus, self.gpus_per_task, "GPUs", "GPUs for each task")

    def _gpus(self, text: str, option: str) -> int:
        if not (
            found := re.fullmatch(r"(?:([^:,|]+):)?([0-9]{1,9})|([^:,|]*[^:,|0-9][^:,|]*)", text)
        ):
            raise InvalidInput(f"Invalid --{option} specification '{text}'; write [MODEL:]COUNT")
        self.models.update(filter(None, [found[1] or found[3]]))
        return int(found[2] or 1)

    def _gres(self, text: str) -> int:
        gpus = 0
        for entry in text.split(",") if text.lower() not in ("", "none") else ():
            name, colon, rest = entry.removeprefix("gres:").partition(":")
            if name == "gpu":
                gpus = self._gpus(rest, "gres") if colon else 1
            elif name in ("mps", "shard"):
                raise InvalidInput(f"--gres={name} is not supported; use `gim submit --gpus 0.5`")
            else:
                self.resources[name] = units.count(rest, "gres", 0) if colon else 1
        return gpus

    def on(self, nodes: int, *, round_up: bool = False) -> Claim:
        """The claim over this many nodes. Raises InvalidInput if they would not be alike."""

        def each(total: int, what: str) -> int:
            return -(-total // nodes) if round_up else _share(total, nodes, what)

        gpus = each(self.gpus, "GPUs") or self.gpus_per_node
        if self.gpus_per_node not in (0, gpus):
            raise InvalidInput("--gpus is not the number of nodes times the GPUs for each node")
        # Slurm makes room for --ntasks-per-node on each node, unless the job has only one task.
        tasks = (self.tasks != 1 and self.tasks_per_node) or each(self.tasks, "tasks")
        if self.tasks > tasks * nodes:
            raise InvalidInput("--ntasks is more than --nodes times --ntasks-per-node")
        if self.tasks_per_gpu:
            gpus = gpus or _share(tasks, self.tasks_per_gpu, "tasks", "tasks for each GPU")
            if not gpus or tasks not in (0, gpus * self.tasks_per_gpu):
                raise InvalidInput("--ntasks-per-gpu needs GPUs, and a count of tasks that agrees")
            tasks = gpus * self.tasks_per_gpu
        tasks = tasks or 1
        if self.gpus_per_task:
            needed = (each(self.tasks, "tasks") or tasks) * self.gpus_per_task
            if gpus not in (0, needed):
                raise InvalidInput(
                    "--gpus-per-task times the tasks is not the job's other count of GPUs; "
                    "leave out one of them"
                )
            gpus = needed
        cpus = (1 if self.overcommit else tasks) * (self.cpus_per_task or 1)
        cpus = max(cpus, self.min_cpus, gpus * self.cpus_per_gpu)
        times = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}
        memory = sum(size * times[name] for name, size in self.memory.items())
        total = self.tasks or tasks * nodes
        return Claim(nodes, total, cpus, memory, gpus, self.model, self.resources, False)


def _share(total: int, among: int, what: str, of: str = "nodes") -> int:
    if total % among:
        raise InvalidInput(
            f"{total} {what} do not divide evenly by {among} {of}, and gim claims the same on "
            f"each node; ask for {total + -total % among} {what}, or change the number of {of}"
        )
    return total // among


def _fitting(claim: Claim, sizes: Sequence[NodeOffer]) -> list[NodeOffer]:
    return [
        size
        for size in sizes
        if size.cpus >= claim.cpus
        and size.memory_mib >= claim.memory_mib
        and size.gpus >= claim.gpus
    ]


def claim_for(options: Mapping[str, str], sizes: Sizes, warn: Callable[[str], None]) -> Claim:
    request = _Request(options)
    claim = _layout(request, options, sizes, warn)
    if options.get("exclusive"):
        raise InvalidInput(
            f"--exclusive={options['exclusive']} is not supported; write --exclusive alone"
        )
    is_exclusive, takes_all_memory = "exclusive" in options, 0 in request.memory.values()
    if not is_exclusive and not takes_all_memory:
        return claim
    if not (fitting := _fitting(claim, sizes(request.model))):
        # The size of a machine that is yet to be launched is not known.
        return claim._replace(exclusive=True)
    if is_exclusive:
        claim = claim._replace(exclusive=True, whole_cpus=min(size.cpus for size in fitting))
    if takes_all_memory:
        memories = {size.memory_mib for size in fitting}
        claim = claim._replace(memory_mib=min(memories))
        if max(memories) > 1.05 * min(memories) and not is_exclusive:
            warn(f"--mem=0 claims {min(memories)} MiB, which is all that the smallest node has")
    return claim


def _node_range(options: Mapping[str, str]) -> tuple[int, int]:
    """The least and the most, or zeros if the options do not say."""
    listed = len(_node_names(options, "nodelist"))
    if "nodes" not in options:
        return listed, listed
    first, dash, last = options["nodes"].partition("-")
    least, most = units.count(first, "nodes"), units.count(last if dash else first, "nodes")
    if most < least:
        raise InvalidInput(f"Invalid node count specification '{options['nodes']}'")
    if 0 < listed < least:
        raise InvalidInput(
            f"--nodelist names {listed} of the job's nodes, and --nodes asks for "
            f"{options['nodes']}; name them all, or use --exclude"
        )
    return (min(listed, most),) * 2 if listed else (least, most)


def _layout(
    request: _Request, options: Mapping[str, str], sizes: Sizes, warn: Callable[[str], None]
) -> Claim:
    least, most = _node_range(options)
    if 0 < request.tasks < least:
        warn(
            f"can't run {request.tasks} processes on {least} nodes, "
            f"setting nnodes to {request.tasks}"
        )
        return request.on(request.tasks)
    if least and least == most:
        return request.on(least)
    if not least and request.tasks and request.tasks_per_node:
        return request.on(-(-request.tasks // request.tasks_per_node))
    if not least and request.gpus and request.gpus_per_node:
        return request.on(_share(request.gpus, request.gpus_per_node, "GPUs", "GPUs for each node"))
    # Each node gets at least one of the job's tasks, and one of its GPUs.
    most = min(
        filter(None, (most or request.tasks or request.gpus or 1, request.tasks, request.gpus))
    )
    if most <= max(least, 1):
        return request.on(least or 1)
    fleet, counts = sizes(request.model), range(least or 1, min(most, _MAX_NODES) + 1)
    if least and "use-min-nodes" not in options:
        for claim in _possible(request, reversed(counts), round_up=False):
            if sum(size.is_idle for size in _fitting(claim, fleet)) >= claim.nodes:
                return claim
    # As few nodes as will hold it. If none will, the server says what is lacking.
    fewest = None
    for claim in _possible(request, counts, round_up=True):
        if fitting := _fitting(claim, fleet):
            fewest = fewest or claim.nodes
            if len(fitting) >= claim.nodes:
                return request.on(claim.nodes)
    return request.on(fewest or least or 1)


def _possible(request: _Request, counts: Iterable[int], round_up: bool) -> Iterator[Claim]:
    for nodes in counts:
        with contextlib.suppress(InvalidInput):
            yield request.on(nodes, round_up=round_up)
