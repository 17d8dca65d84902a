"""Finding the jobs that ids and filters name, without listing more than is needed."""

import itertools
import pwd
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Final, NamedTuple

from instance_manager import Client, InvalidInput, NotFound, PermissionDenied, Unauthenticated
from instance_manager.slurm import hostlist, ids
from instance_manager.slurm.labels import JobFacts, to_labels
from instance_manager.slurm.options import Option, accept, harmless, honoured, scan
from instance_manager.slurm.queries.jobs import Job
from instance_manager.v1.workload_pb2 import Workload

CLUSTER_NAME: Final = "gim"
# For how many seconds `squeue` and `scontrol show job` still list a job that has finished.
MIN_JOB_AGE: Final = 300
INVALID_ID: Final = "Invalid job id specified"
CLUSTERS: Final = honoured("M|clusters= cluster=", f"only {CLUSTER_NAME} or all")
VERBOSE: Final = harmless("v|verbose", "there is no more to tell")


def read_options(
    table: Sequence[Option],
    arguments: Sequence[str],
    defaults: Mapping[str, str] | None = None,
    adding: Iterable[str] = (),
) -> tuple[dict[str, str], list[str]]:
    """The options over their `defaults`, and the operands. Repeats of those in `adding` add up."""
    given, operands = scan(table, arguments, permute=True)
    by_name = {option.name: option for option in table}
    options = accept([(by_name[name], value) for name, value in (defaults or {}).items()] + given)
    for name in adding:
        if values := [value for option, value in given if option.name == name]:
            options[name] = ",".join(values)
    clusters = options.get("clusters", options.get("cluster", "all"))
    if clusters.lower() not in ("all", "-1", CLUSTER_NAME):
        raise InvalidInput(f"there is no cluster '{clusters}'; GIM_CREDENTIALS chooses the server")
    return options, operands


def from_variables(variables: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    """The options that these variables set."""
    return {option: variables[name] for name, option in names.items() if variables.get(name)}


def listed(options: Mapping[str, str], *spellings: str) -> list[str]:
    """The items of a comma-separated option. An empty one is refused, or it would match all."""
    items = []
    for name in filter(options.__contains__, spellings):
        if not (given := [item for item in map(str.strip, options[name].split(",")) if item]):
            raise InvalidInput(f"--{name} is empty")
        items += given
    return list(dict.fromkeys(items))


def user_name(text: str) -> str:
    """From a name or a uid."""
    try:
        return pwd.getpwuid(int(text)).pw_name if text.isdecimal() else text
    except (KeyError, OverflowError, ValueError):
        raise InvalidInput(f"Invalid user: {text}") from None


class JobReference(NamedTuple):
    """A job, a member or an array, and for ARRAY_[RANGES], which of its members."""

    text: str
    workload: str
    spans: Sequence[range] = ()


def parse_references(words: Iterable[str]) -> list[JobReference]:
    return [_reference(text) for word in words for text in split_ids(word)]


def split_ids(text: str) -> list[str]:
    """At spaces and commas, apart from those in brackets."""
    return re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text)


def _reference(text: str) -> JobReference:
    invalid = InvalidInput(f"Invalid job id: {text}")
    if re.fullmatch(r"[0-9]{1,19}(_[0-9]{1,10})?", text):
        return JobReference(text, ids.workload_id(text))
    if not (found := re.fullmatch(r"([0-9]{1,9})_(?:\*|\[([^%]+)(?:%[0-9]+)?\])", text)):
        raise invalid
    spans = []
    for span in found[2].split(",") if found[2] else ():
        ends = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10})(?::([1-9][0-9]{0,9}))?)?", span)
        if not ends or int(ends[2] or ends[1]) < int(ends[1]):
            raise invalid
        spans.append(range(int(ends[1]), int(ends[2] or ends[1]) + 1, int(ends[3] or 1)))
    return JobReference(text, str(int(found[1])), spans)


class JobFilter(NamedTuple):
    """A job must match one item of each list that is not empty."""

    users: Sequence[str] = ()
    names: Sequence[str] = ()
    accounts: Sequence[str] = ()
    partitions: Sequence[str] = ()
    nodes: frozenset[str] = frozenset()

    def matches(self, job: Job) -> bool:
        return (
            (not self.users or job.workload.owner in self.users)
            and (not self.names or job.name in self.names)
            and (not self.accounts or job.spec.project in self.accounts)
            and (not self.nodes or not self.nodes.isdisjoint(job.nodes))
            and (not self.partitions or any(p in self.partitions for p in job.partition.split(",")))
        )

    def queries(self) -> list[dict[str, Any]]:
        """Keywords of the client's listings, which together cover all that matches."""
        # A batch job's name is in a label, as gim's own names cannot hold every character.
        by_name: list[dict[str, Any]] = [{"name": name} for name in self.names]
        by_name += ({"labels": to_labels(JobFacts(name=name))} for name in self.names)
        choices = itertools.product(self.users or [""], self.accounts or [""], by_name or [{}])
        return [{"user": user, "project": project, **named} for user, project, named in choices]


def filter_of(options: Mapping[str, str], me: Callable[[], str]) -> JobFilter:
    """From the filters of `squeue` or `sacct`, under any of their spellings."""
    users = [user_name(user) for user in listed(options, "user", "users", "uid")]
    return JobFilter(
        [me()] if "me" in options else users,
        listed(options, "name"),
        listed(options, "account", "accounts"),
        listed(options, "partition", "partitions"),
        nodes_of(options),
    )


def nodes_of(options: Mapping[str, str]) -> frozenset[str]:
    return frozenset(hostlist.expand(options["nodelist"]) if listed(options, "nodelist") else ())


class Finder:
    """Asks the server for jobs, and for the pools that they are shown in. Serves one listing."""

    def __init__(self, client: Client) -> None:
        self._client, self.now = client, time.time()

    def job(self, workload: Workload) -> Job:
        return Job(workload, self.now, self._pools_of)

    def named(self, reference: JobReference, *, finished: bool = True) -> list[Job] | None:
        """None if there is no such job. Without `finished`, an array gives only live members."""
        try:
            found = self._client.show(reference.workload)
        except NotFound:
            return None
        if not found.members:
            return None if reference.spans else [self.job(found)]
        members = self._listing([{"array": found.id}], 0 if finished else None, found)
        spans = reference.spans
        return [j for j in members if not spans or any(j.order[1] in span for span in spans)]

    def all_named(self, references: Iterable[JobReference], *, finished: bool = True) -> list[Job]:
        found = (self.named(reference, finished=finished) or () for reference in references)
        return list({job.id: job for jobs in found for job in jobs}.values())

    def matching(self, wanted: JobFilter, since: float | None = None) -> list[Job]:
        """The live jobs and, if `since` is given, those that have finished since then."""
        return list(filter(wanted.matches, self._listing(wanted.queries(), since)))

    def _listing(
        self, queries: Sequence[dict[str, Any]], since: float | None, array: Workload | None = None
    ) -> list[Job]:
        # The queue is read first, so that a job which finishes meanwhile is not missed.
        found = {each.id: each for query in queries for each in self._client.queue(**query)}
        if since is not None and not (array and len(found) == len(array.members)):
            # The margin allows for a server whose clock has been set back.
            since = max(since, array.submitted_at - 3600 if array else 0)
            for query in queries:
                history = self._client.history(limit=None, since=since, **query)
                found.update((each.id, each) for each in history)
        return list(map(self.job, found.values()))

    def _pools_of(self, nodes: Sequence[str]) -> Sequence[str]:
        if not nodes or len(self._pools) < 2:
            return self._pools
        return sorted({self._node_pools[node] for node in nodes if node in self._node_pools})

    @cached_property
    def _pools(self) -> list[str]:
        try:
            return sorted(pool.name for pool in self._client.pools().pools)
        except (PermissionDenied, Unauthenticated):
            return []  # A job's own credential shows that job, but not the fleet.

    @cached_property
    def _node_pools(self) -> dict[str, str]:
        nodes = (status.node for status in self._client.nodes())
        return {node.name: node.inventory.pool or "default" for node in nodes}
