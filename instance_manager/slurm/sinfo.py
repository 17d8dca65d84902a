"""`sinfo`: pools and their nodes."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from instance_manager import Client, InvalidInput
from instance_manager.slurm import hostlist
from instance_manager.slurm.options import harmless, honoured, refused
from instance_manager.slurm.queries import selection, tables
from instance_manager.slurm.queries.nodes import (
    Host,
    Partition,
    gres,
    natural_order,
    read_partitions,
)
from instance_manager.slurm.queries.selection import listed
from instance_manager.slurm.queries.tables import Column, Field

USAGE: Final = "sinfo [OPTIONS]"
OPTIONS: Final = [
    *honoured("p|partition= n|nodes= t|states= d|dead r|responding R|list-reasons"),
    *honoured("o|format= O|Format= h|noheader l|long N|Node s|summarize S|sort= i|iterate="),
    *honoured("e|exact", "nodes that differ are always listed apart"),
    *honoured("a|all hide local noconvert", "no partition is hidden, and there is one cluster"),
    *selection.CLUSTERS,
    *selection.VERBOSE,
    *harmless("federation", "there is one cluster"),
    *refused("T|reservation", "use `gim reservations`"),
    *refused("json yaml", "use `gim nodes --json`"),
]
_VARIABLES: Final = {"SINFO_PARTITION": "partition", "SINFO_SORT": "sort"}
# The first whose options are all given is used.
_LAYOUTS: Final = (
    ({"summarize"}, "%#P %.5a %.10l %.16F %N"),
    ({"Node", "long"}, "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
    ({"Node"}, "%#N %.6D %.#P %6t"),
    ({"list-reasons", "long"}, "%20E %12U %19H %6t %N"),
    ({"list-reasons"}, "%20E %9u %19H %N"),
    ({"long"}, "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"),
)
_DEFAULT: Final = "%#P %.5a %.10l %.6D %.6t %N"
# In the order in which they are listed.
_STATE_CODES: Final = {
    "down": "down",
    "draining": "drng",
    "drained": "drain",
    "mixed": "mix",
    "allocated": "alloc",
    "idle": "idle",
}


def _is_in(*states: str) -> Callable[[Host], bool]:
    return lambda host: host.state in states


_STATE_FILTERS: Final[Mapping[str, Callable[[Host], bool]]] = {
    **{state: _is_in(state) for state in _STATE_CODES},
    **{code: _is_in(state) for state, code in _STATE_CODES.items()},
    "drain": _is_in("draining", "drained"),
    "no_respond": lambda host: not host.responds,
    "all": lambda _: True,
    **dict.fromkeys(
        ("comp", "completing", "fail", "future", "maint", "planned", "reserved", "resv", "unknown"),
        lambda _: False,
    ),
}


# A row is a partition with only those of its nodes that look alike in the chosen format.
Row = Partition


def _each(value: Callable[[Host], object], empty: object = "n/a") -> Callable[[Row], object]:
    return lambda row: value(row.hosts[0]) if row.hosts else empty


def _node_counts(row: Row) -> tuple[int, int, int, int]:
    busy = sum(host.state in ("mixed", "allocated", "draining") for host in row.hosts)
    idle = sum(host.state == "idle" and host.is_usable for host in row.hosts)
    return busy, idle, len(row.hosts) - busy - idle, len(row.hosts)


def _cpu_counts(row: Row) -> str:
    used, total = sum(h.used_cpus for h in row.hosts), sum(h.cpus for h in row.hosts)
    idle = sum(host.cpus - host.used_cpus for host in row.hosts if host.is_usable)
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _time_limit(row: Row) -> str:
    if row.max_time is None:
        return "n/a"
    return tables.clock(row.max_time) if row.max_time else "infinite"


def _star(host: Host) -> str:
    return "" if host.responds else "*"


# These add up over a row's nodes, so they do not set nodes apart.
_SUMS: Final = (
    Field("D", "nodes", "NODES", lambda row: len(row.hosts)),
    Field("N", "nodelist", "NODELIST", lambda row: hostlist.compress(h.name for h in row.hosts)),
    Field("A", "nodeai", "NODES(A/I)", lambda row: "{}/{}".format(*_node_counts(row))),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", lambda row: "{}/{}/{}/{}".format(*_node_counts(row))),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", _cpu_counts),
)
FIELDS: Final = (
    Field("P", "partition", "PARTITION", lambda row: row.name + "*" * row.is_default),
    Field("R", "partitionname", "PARTITION", lambda row: row.name),
    *_SUMS,
    Field("T", "statelong", "STATE", _each(lambda host: host.state + _star(host))),
    Field("t", "statecompact state", "STATE", _each(lambda h: _STATE_CODES[h.state] + _star(h))),
    Field("E", "reason", "REASON", _each(lambda host: host.reason or "none")),
    Field("n", "nodehost", "HOSTNAMES", _each(lambda host: host.name)),
    Field("o", "nodeaddr", "NODE_ADDR", _each(lambda host: host.address)),
    Field("c", "cpus", "CPUS", _each(lambda host: host.cpus, 0)),
    Field("m", "memory", "MEMORY", _each(lambda host: host.memory, 0)),
    Field("", "allocmem", "ALLOCMEM", _each(lambda host: host.used_memory, 0)),
    Field("G", "gres", "GRES", _each(lambda host: gres(host, host.gpus))),
    Field("", "gresused", "GRES_USED", _each(lambda host: gres(host, host.used_gpus))),
    Field("f", "features", "AVAIL_FEATURES", _each(lambda host: host.features or "(null)")),
    Field("b", "features_act", "ACTIVE_FEATURES", _each(lambda host: host.features or "(null)")),
    Field("a", "available", "AVAIL", lambda _: "up"),
    Field("s", "size", "JOB_SIZE", lambda _: "1-infinite"),
    Field("r", "root", "ROOT", lambda _: "no"),
    Field("h", "oversubscribe", "OVERSUBSCRIBE", lambda _: "NO"),
    Field("g", "groups", "GROUPS", lambda _: "all"),
    Field("V", "cluster", "CLUSTER", lambda _: selection.CLUSTER_NAME),
    Field("l", "time", "TIMELIMIT", _time_limit),
    Field("L", "defaulttime", "DEFAULTTIME", lambda _: "n/a"),
    Field("e", "freemem", "FREE_MEM", lambda _: "N/A"),
    Field("O", "cpusload", "CPU_LOAD", lambda _: "N/A"),
    Field("z", "socketcorethread", "S:C:T", lambda _: "N/A"),
    Field("d", "disk", "TMP_DISK", lambda _: "N/A"),
    Field("w", "weight", "WEIGHT", lambda _: "N/A"),
    Field("u", "user", "USER", lambda _: "Unknown"),
    Field("U", "userlong", "USER", lambda _: "Unknown"),
    Field("H", "timestamp", "TIMESTAMP", lambda _: "Unknown"),
)
_SORT_KEYS: Final[Mapping[str, Callable[[Row], Any]]] = {
    **{field.letter: field.value for field in FIELDS if field.letter},
    **dict.fromkeys("Nn", lambda row: natural_order(row.hosts[0].name if row.hosts else "")),
    **dict.fromkeys("tT", lambda row: [-list(_STATE_CODES).index(h.state) for h in row.hosts[:1]]),
}


def _tests(options: Mapping[str, str]) -> list[Callable[[Host], bool]]:
    """What a node must pass to be listed."""
    states = [state.lower() for state in listed(options, "states")]
    if unknown := [state for state in states if state not in _STATE_FILTERS]:
        raise InvalidInput(f"Invalid node state specified: {unknown[0]}")
    names = set(hostlist.expand(options.get("nodes", "")))
    tests: dict[str, Callable[[Host], bool]] = {
        "states": lambda host: any(_STATE_FILTERS[state](host) for state in states),
        "nodes": lambda host: host.name in names,
        "dead": lambda host: not host.responds,
        "responding": lambda host: host.responds,
        "list-reasons": lambda host: not host.is_usable,
    }
    return [test for option, test in tests.items() if option in options]


def rows_of(
    partitions: Sequence[Partition], options: Mapping[str, str], columns: Sequence[Column]
) -> list[Row]:
    tests, wanted = _tests(options), listed(options, "partition")
    telling = [column.field for column in columns if column.field not in _SUMS]
    shows_partitions = any(field.heading == "PARTITION" for field in telling)
    rows: dict[object, Row] = {}
    for partition in partitions:
        if wanted and partition.name not in wanted:
            continue
        chosen = [host for host in partition.hosts if all(test(host) for test in tests)]
        if not chosen and shows_partitions and "Node" not in options:
            rows[partition.name] = partition._replace(hosts=[])
        for host in chosen:
            alone = partition._replace(hosts=[host])
            key = (host.name * ("Node" in options), *(field.value(alone) for field in telling))
            if key in rows:
                rows[key].hosts.append(host)
            else:
                rows[key] = alone
    ordered = list(rows.values())
    order = options.get("sort", "N" if "Node" in options else "R,-t")
    tables.sort(ordered, order.replace("#", ""), _SORT_KEYS)
    return ordered


def columns_for(options: Mapping[str, str]) -> list[Column]:
    layout = next((text for needed, text in _LAYOUTS if needed <= options.keys()), "")
    return tables.chosen_format(
        options, "" if layout else "SINFO_FORMAT", layout or _DEFAULT, FIELDS
    )


def main(arguments: Sequence[str]) -> int:
    defaults = selection.from_variables(os.environ, _VARIABLES)
    options, operands = selection.read_options(OPTIONS, arguments, defaults)
    if operands:
        raise InvalidInput(f"Unrecognized option: {operands[0]}")
    columns = columns_for(options)

    def report() -> int:
        rows = rows_of(read_partitions(client), options, columns)
        for line in tables.lines(columns, rows, "noheader" not in options):
            print(line)
        return 0

    with Client() as client:
        return tables.repeat(options, report)
