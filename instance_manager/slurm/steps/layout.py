"""Which of a job's nodes a step uses, and each task's rank and GPUs there."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from instance_manager import InvalidInput
from instance_manager.slurm import claims, units


class Node(NamedTuple):
    """One part of the job. CPUs and GPUs are counted by their places in its claim."""

    part: int
    name: str
    cpus: Sequence[int]
    gpus: Sequence[int]


class Rank(NamedTuple):
    """One task. Its number is its place in the step's list."""

    # The share of the node that the whole step has, and that node's place in the step.
    node: Node
    node_id: int
    local_id: int
    gpus: Sequence[int]


class StepShape:
    """What the options ask of a job's nodes. Raises InvalidInput if they could never have it."""

    def __init__(
        self, options: Mapping[str, str], nodes: Sequence[Node], warn: Callable[[str], None]
    ) -> None:
        self._options = options
        self._cpus_per_task = self._number("cpus-per-task")
        self.is_exact = bool({"exact", "exclusive", "cpus-per-task"} & options.keys())
        self._is_cyclic = _is_cyclic(options.get("distribution", "block"))
        self._required, self._allowed = _choice(options, nodes)
        self._gpus_per_task, self._tasks_per_gpu = _binding(options, warn)
        self.counts = self._count_tasks(len(nodes[0].gpus), warn)
        self._gpus = self._count_gpus(len(nodes[0].gpus))
        if not self.place(nodes):
            raise InvalidInput("More processors requested than permitted")

    def _number(self, name: str) -> int:
        return units.count(self._options[name], name) if name in self._options else 0

    def _count_tasks(self, gpus: int, warn: Callable[[str], None]) -> list[int]:
        tasks, per_node = self._number("ntasks"), self._number("ntasks-per-node")
        least, dash, most = self._options.get("nodes", "").partition("-")
        if least:
            nodes = units.count(least, "nodes")
            if dash:
                nodes = max(nodes, min(units.count(most, "nodes"), len(self._allowed)))
            if 0 < tasks < nodes:
                warn(f"can't run {tasks} processes on {nodes} nodes, setting nnodes to {tasks}")
        else:
            needed = -(-tasks // per_node) if per_node else 0
            nodes = len(self._required) or needed or len(self._allowed)
        nodes = min(nodes, tasks or nodes)
        if nodes > len(self._allowed):
            raise InvalidInput(f"Only allocated {len(self._allowed)} nodes asked for {nodes}")
        if nodes < len(self._required):
            self._allowed, self._required = self._required, []
        if "ntasks-per-gpu" in self._options and not (tasks or per_node):
            per_node = self._tasks_per_gpu * gpus
        tasks = tasks or nodes * (per_node or 1)
        if 0 < per_node < tasks and tasks // nodes != per_node:
            warn(
                f"can't honor --ntasks-per-node set to {per_node} which doesn't match the "
                f"requested tasks {tasks} with the number of requested nodes {nodes}. Ignoring "
                "--ntasks-per-node."
            )
        return _spread(tasks, nodes)

    def _count_gpus(self, most: int) -> list[int]:
        """A step that does not say has all of the job's GPUs on its nodes."""
        options, nodes = self._options, len(self.counts)
        per_task = [count * self._gpus_per_task for count in self.counts]
        if "gpus" in options:
            wanted = _spread(_gpu_count(options["gpus"]), nodes)
        elif "gpus-per-node" in options:
            wanted = [_gpu_count(options["gpus-per-node"])] * nodes
        elif found := re.search(r"(?:^|,)(?:gres:)?gpu(?::([^,]*))?(,|$)", options.get("gres", "")):
            wanted = [_gpu_count(found[1] or "1")] * nodes
        elif options.get("gres", "").lower() == "none":
            wanted = [0] * nodes
        else:
            wanted = per_task if "gpus-per-task" in options else [most] * nodes
        if max(wanted) > most or any(a > b for a, b in zip(per_task, wanted, strict=True)):
            raise InvalidInput(
                f"Invalid generic resource (gres) specification: the step needs "
                f"{max(*wanted, *per_task)} GPUs on a node, and has {min(most, *wanted)}"
            )
        return wanted

    def place(self, free: Sequence[Node]) -> list[Rank] | None:
        """The step's tasks in what is free of the job's nodes, or None if it has to wait."""
        candidates = [node for node in free if node.part in self._allowed]
        if "relative" in self._options:
            candidates = candidates[: len(self.counts)]
        elif not self.is_exact:  # Under Slurm, such steps each get nodes of their own.
            candidates.sort(key=lambda node: -len(node.cpus))
        candidates.sort(key=lambda node: node.part not in self._required)
        fitting = [node for node in candidates if self._share(node, -1)]
        chosen = sorted(fitting[: len(self.counts)])
        shares = list(filter(None, (self._share(node, n) for n, node in enumerate(chosen))))
        if len(shares) < len(self.counts) or set(self._required) - {n.part for n in shares}:
            return None
        places = [(n, local) for n, count in enumerate(self.counts) for local in range(count)]
        if self._is_cyclic:
            places.sort(key=lambda place: place[::-1])
        return [Rank(shares[n], n, local, self._seen(shares[n], local)) for n, local in places]

    def _share(self, node: Node, node_id: int) -> Node | None:
        gpus = self._gpus[node_id]
        cpus = self.counts[node_id] * (self._cpus_per_task or 1)
        if "overcommit" in self._options:
            cpus = 0
        if len(node.cpus) < cpus or len(node.gpus) < gpus:
            return None
        return node._replace(cpus=node.cpus[:cpus], gpus=node.gpus[:gpus])

    def _seen(self, node: Node, local_id: int) -> Sequence[int]:
        if self._options.get("gpu-bind", "").endswith("none") or not node.gpus:
            return node.gpus
        if each := self._gpus_per_task:
            return node.gpus[local_id * each : (local_id + 1) * each]
        if self._tasks_per_gpu:
            return [node.gpus[local_id // self._tasks_per_gpu % len(node.gpus)]]
        return node.gpus


def by_node(ranks: Sequence[Rank]) -> list[tuple[Node, list[int]]]:
    """The step's nodes in order, each with the numbers of its tasks."""
    numbers = sorted(range(len(ranks)), key=lambda number: ranks[number].node_id)
    runs = itertools.groupby(numbers, lambda number: ranks[number].node)
    return [(node, list(run)) for node, run in runs]


def _spread(total: int, among: int) -> list[int]:
    return [total // among + (place < total % among) for place in range(among)]


def _gpu_count(text: str) -> int:
    """From [MODEL:]COUNT, or MODEL for one. The job has only one model."""
    model, _, count = text.rpartition(":")
    return units.count(count, "gpus", 0) if model or not re.match(r"\w*[^\W\d]", count) else 1


def _is_cyclic(distribution: str) -> bool:
    """What follows a colon is about sockets and cores."""
    among_nodes = re.split(r"[:,]", distribution.lower())[0]
    if among_nodes not in ("block", "cyclic", "*"):
        raise InvalidInput(f"--distribution={distribution} is not supported; use block or cyclic")
    return among_nodes == "cyclic"


def _binding(options: Mapping[str, str], warn: Callable[[str], None]) -> tuple[int, int]:
    """The GPUs for each task and the tasks for each GPU, or 0."""
    per_task = _gpu_count(options.get("gpus-per-task", "0"))
    per_gpu = units.count(options.get("ntasks-per-gpu", "0"), "ntasks-per-gpu", 0)
    match options.get("gpu-bind", "none").removeprefix("verbose,").split(":"):
        case ["per_task", count]:
            return units.count(count, "gpu-bind"), 0
        case ["single", count]:
            return per_task, units.count(count, "gpu-bind")
        case ["closest"]:
            warn("--gpu-bind=closest is ignored: gim does not bind tasks to cores")
        case ["none"]:
            pass
        case _:
            raise InvalidInput(
                f"--gpu-bind={options['gpu-bind']} is not supported; use --gpus-per-task"
            )
    return per_task, per_gpu


def _choice(options: Mapping[str, str], nodes: Sequence[Node]) -> tuple[list[int], list[int]]:
    """The parts that the step must use, and those that it may."""
    named = claims.placement({k: options[k] for k in ("nodelist", "exclude") if k in options})
    listed, excluded = named["node"] or [], named["exclude"] or []
    if "relative" in options and (listed or excluded):
        raise InvalidInput("-r,--relative not allowed with -w,--nodelist or -x,--exclude.")
    first = units.count(options.get("relative", "0"), "relative", 0)
    allowed = {node.name: node.part for node in nodes[first:] if node.name not in excluded}
    if not allowed or set(listed) - allowed.keys():
        raise InvalidInput("Requested node configuration is not available")
    return [allowed[name] for name in listed], list(allowed.values())
