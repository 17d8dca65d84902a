"""`scontrol`: showing jobs, nodes and partitions, and changing jobs."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final

from instance_manager import Client, GimError, InvalidInput, NotFound, Unavailable, WrongState
from instance_manager.slurm import VERSION, hostlist, units
from instance_manager.slurm.options import harmless, honoured, refused
from instance_manager.slurm.queries import records, selection
from instance_manager.slurm.queries.jobs import Job, folded
from instance_manager.slurm.queries.nodes import read_partitions
from instance_manager.slurm.queries.tables import date, shown
from instance_manager.v1.workload_pb2 import Workload

USAGE: Final = """scontrol [OPTIONS] COMMAND

Commands:
  show job|node|partition [NAME]    show hostnames|hostlist|hostlistsorted [LIST]
  show config                       ping
  hold|release|requeue|requeuehold JOBS
  update JobId=JOBS TimeLimit=[+|-]TIME"""
OPTIONS: Final = [
    *honoured("o|oneliner Q|quiet h|help"),
    *honoured("a|all hide local", "no partition is hidden, and there is one cluster"),
    *selection.CLUSTERS,
    *selection.VERBOSE,
    *harmless("d|details", "`gim show` names a job's GPUs"),
    *harmless("federation sibling F|future", "there is one cluster, and every node is listed"),
    *refused("u|uid=", "GIM_CREDENTIALS decides who is asking"),
    *refused("json yaml", "use `gim show --json`"),
]
# An array may have this many members, whatever their indexes.
_MAX_ARRAY_SIZE: Final = 10_000

_Options = Mapping[str, str]


def main(arguments: Sequence[str]) -> int:
    options, words = selection.read_options(OPTIONS, arguments)
    if not words:
        raise InvalidInput("there is no interactive mode; see `scontrol --help`")
    verb, *rest = words
    if not (command := _COMMANDS.get(verb.lower())):
        raise InvalidInput(f"'{verb}' is not supported; use {', '.join(_COMMANDS)}, or `gim`")
    return command(rest, options)


def _fail(text: str) -> int:
    print(shown(text), file=sys.stderr)
    return 1


def _show(words: Sequence[str], options: _Options) -> int:
    entity, _, attached = (words[0] if words else "").partition("=")
    names = [attached, *words[1:]] if attached else words[1:]
    # As in Slurm, a name may be cut short.
    matches = [name for name in _ENTITIES if entity[2:] and name.startswith(entity.lower())]
    if not matches:
        raise InvalidInput(f"cannot show '{entity}'; use {', '.join(_ENTITIES)}")
    if names[1:]:
        raise InvalidInput("too many arguments for keyword:show")
    return _ENTITIES[matches[0]](names[0] if names else "", options)


def _print_records(found: Iterable[records.Record], options: _Options) -> int:
    for record in found:
        print(records.text(record, "oneliner" in options))
    return 0


def _show_jobs(name: str, options: _Options) -> int:
    with Client() as client:
        finder = selection.Finder(client)
        references = selection.parse_references([name])
        if not references:
            jobs = finder.matching(selection.JobFilter(), finder.now - selection.MIN_JOB_AGE)
        elif not (jobs := finder.all_named(references)):
            return _fail(f"slurm_load_jobs error: {selection.INVALID_ID}")
        if not jobs:
            print("No jobs in the system")
        names_members = any("_" in reference.workload for reference in references)
        return _print_records(map(records.of_job, jobs if names_members else folded(jobs)), options)


def _show_nodes(names: str, options: _Options) -> int:
    with Client() as client:
        hosts = {host.name: host for each in read_partitions(client) for host in each.hosts}
    wanted = hostlist.expand(names) or list(hosts)
    _print_records((records.of_node(hosts[name]) for name in wanted if name in hosts), options)
    return max([_fail(f"Node {name} not found") for name in wanted if name not in hosts], default=0)


def _show_partitions(name: str, options: _Options) -> int:
    with Client() as client:
        partitions = [each for each in read_partitions(client) if name in ("", each.name)]
    if name and not partitions:
        return _fail(f"Partition {name} not found")
    return _print_records(map(records.of_partition, partitions), options)


def _show_config(_name: str, _options: _Options) -> int:
    settings = {
        "ClusterName": selection.CLUSTER_NAME,
        "MaxArraySize": _MAX_ARRAY_SIZE,
        "MinJobAge": f"{selection.MIN_JOB_AGE} sec",
        "SLURM_VERSION": VERSION,
    }
    print(f"Configuration data as of {date(time.time(), '')}")
    for name, value in settings.items():
        print(f"{name:23} = {value}")
    return 0


def _show_hostnames(text: str, _options: _Options) -> int:
    if not (text := text or os.getenv("SLURM_JOB_NODELIST") or os.getenv("SLURM_NODELIST") or ""):
        raise InvalidInput("host list is empty")
    for name in hostlist.expand(text):
        print(shown(name))
    return 0


def _show_hostlist(text: str, arrange: Callable[[list[str]], list[str]]) -> int:
    if text.startswith("/"):
        text = hostlist.read(text)
    if not (names := hostlist.expand(text)):
        raise InvalidInput("host list is empty")
    print(shown(hostlist.compress(arrange(names))))
    return 0


def _ping(_words: Sequence[str], _options: _Options) -> int:
    with Client() as client:
        client.whoami()
    print(f"Slurmctld(primary) at {selection.CLUSTER_NAME} is UP")
    return 0


def _change(words: Sequence[str], action: Callable[[Client, str], object]) -> int:
    """Apply the action to each job or array that is named. One failure does not stop the rest."""
    references = selection.parse_references(re.sub(r"(?i)^job(id)?=", "", word) for word in words)
    if not references:
        raise InvalidInput("name at least one job")
    code = 0
    with Client() as client:
        for reference in references:
            targets = [reference.workload]
            if reference.spans:
                members = selection.Finder(client).named(reference, finished=False) or []
                targets = [job.id for job in members]
            if not targets:
                code = _fail(f"{selection.INVALID_ID} for job {reference.text}")
            for target in targets:
                try:
                    action(client, target)
                except NotFound:
                    code = _fail(f"{selection.INVALID_ID} for job {reference.text}")
                except Unavailable:
                    raise
                except GimError as error:
                    code = _fail(f"{error} for job {target}")
    return code


def _release(client: Client, target: str) -> None:
    try:
        client.release(target)
    except WrongState:
        # Releasing a job that runs is no error in Slurm.
        if (found := client.show(target)).held or found.HasField("outcome"):
            raise


def _requeue(client: Client, target: str, hold: bool = False) -> None:
    job = selection.Finder(client).job(client.show(target))
    if job.facts.requeue == "0":
        raise WrongState("Requested operation is presently disabled")
    client.requeue(target, hold=hold)


def new_limit(text: str, job: Callable[[], Job]) -> float:
    """In seconds, from TIME, +TIME or -TIME. 0 means no limit."""
    if text == "-1" or not text.startswith(("+", "-")):
        return units.minutes(text, "TimeLimit") * 60
    change, present = units.minutes(text[1:], "TimeLimit") * 60, job()
    if present.workload.members or not present.time_limit:
        raise InvalidInput("only one job that has a time limit can have it raised or lowered")
    if (limit := present.time_limit + (change if text[0] == "+" else -change)) <= 0:
        raise InvalidInput("that would leave no time")
    return limit


def _update(words: Sequence[str], _options: _Options) -> int:
    text = re.sub(r"([+-])=", r"=\1", " ".join(words))
    pairs = re.findall(r"([^\s=]+)(?:=|\s+|$)(\S*)", text)
    settings = {key.lower(): value for key, value in pairs}
    names = {"job": "jobid", "time": "timelimit"}
    settings = {names.get(key, key): value for key, value in settings.items()}
    if settings.keys() != {"jobid", "timelimit"}:
        other = next((key for key in settings if key not in names.values()), None)
        raise InvalidInput(
            (f"updating '{other}' is not supported; " if other else "")
            + "write `update JobId=ID TimeLimit=TIME`, or use `gim update` or `gim drain`"
        )

    def update(client: Client, target: str) -> Workload:
        finder = selection.Finder(client)
        limit = new_limit(settings["timelimit"], lambda: finder.job(client.show(target)))
        return client.update(target, time=f"{limit:.0f}s")

    return _change([settings["jobid"]], update)


_ENTITIES: Final[Mapping[str, Callable[[str, _Options], int]]] = {
    "jobs": _show_jobs,
    "jobid": _show_jobs,
    "nodes": _show_nodes,
    "partitions": _show_partitions,
    "config": _show_config,
    "hostnames": _show_hostnames,
    "hostlist": lambda text, _: _show_hostlist(text, list),
    "hostlistsorted": lambda text, _: _show_hostlist(text, records.sorted_names),
}
_COMMANDS: Final[Mapping[str, Callable[[Sequence[str], _Options], int]]] = {
    "show": _show,
    "hold": lambda words, _: _change(words, Client.hold),
    "uhold": lambda words, _: _change(words, Client.hold),
    "release": lambda words, _: _change(words, _release),
    "requeue": lambda words, _: _change(words, _requeue),
    "requeuehold": lambda words, _: _change(words, lambda c, job: _requeue(c, job, hold=True)),
    "update": _update,
    "ping": _ping,
}
