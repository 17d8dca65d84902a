"""`sacct`: the jobs of a period, finished or not."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Final, NamedTuple

from instance_manager import Client, InvalidInput
from instance_manager.slurm import hostlist, units
from instance_manager.slurm.options import harmless, honoured, refused
from instance_manager.slurm.queries import job_fields, selection
from instance_manager.slurm.queries.job_fields import VALUES, tres
from instance_manager.slurm.queries.jobs import Job, folded, parse_states
from instance_manager.slurm.queries.selection import listed
from instance_manager.slurm.queries.tables import checked_width, date, shown, size
from instance_manager.slurm.units import duration_text

USAGE: Final = "sacct [OPTIONS]"
OPTIONS: Final = [
    *honoured("j|jobs=", "of the steps, only .batch has a row"),
    *honoured("u|user= uid= a|allusers name= A|accounts= r|partition= N|nodelist= s|state="),
    *honoured("S|starttime= E|endtime= X|allocations array"),
    *honoured("o|format= fields= b|brief l|long e|helpformat", "measured usage is left blank"),
    *honoured("n|noheader p|parsable P|parsable2 delimiter= units= noconvert"),
    *honoured("L|allclusters local federation", "there is one cluster"),
    *selection.CLUSTERS,
    *selection.VERBOSE,
    *harmless("D|duplicates", "a job has one row; `gim show` lists its attempts"),
    *harmless("c|completion use-local-uid whole-hetjob[=]", "gim has one kind of record"),
    *refused(
        "x|associations= C|constraints= F|flags= g|gid= group= i|nnodes= I|ncpus= q|qos= "
        "R|reason= K|timelimit-max= k|timelimit-min= W|wckeys=",
        "filter by --jobs, --user, --name, --accounts, --partition, --nodelist or --state",
    ),
    *refused("T|truncate", "times are shown whole"),
    *refused("B|batch-script env-vars f|file=", "only a job's own nodes may read its script"),
    *refused("json yaml", "use `gim history --json`"),
]
_MAX_COLUMNS: Final = 1_000
_DEFAULT: Final = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_LAYOUTS: Final = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,"
    "ReqTRES,AllocTRES",
}


class _Field(NamedTuple):
    heading: str
    # A negative width aligns to the left.
    width: int
    value: Callable[[Job], object]


def _fields(unit: str) -> list[_Field]:
    """Sizes are in this unit, or in the most convenient one for ""."""
    unknown = (
        "MaxRSS MaxRSSNode MaxRSSTask AveRSS MaxVMSize MaxVMSizeNode AveVMSize MaxPages AvePages "
        "TotalCPU UserCPU SystemCPU AveCPU MinCPU AveCPUFreq MaxDiskRead MaxDiskWrite AveDiskRead "
        "AveDiskWrite ConsumedEnergy TRESUsageInAve TRESUsageInMax TRESUsageInTot QOS WCKey Group "
        "GID Reservation DerivedExitCode AdminComment SystemComment SubmitLine"
    )
    return [
        _Field("JobID", -12, lambda job: job.id),
        _Field("JobIDRaw", -12, lambda job: job.raw_id),
        _Field("JobName", 10, lambda job: job.name),
        _Field("Account", 10, lambda job: job.spec.project),
        _Field("AllocCPUS", 10, lambda job: job.size[0]),
        _Field("AllocNodes", 10, lambda job: len(job.nodes)),
        _Field("AllocTRES", 10, lambda job: tres(job.allocated, len(job.nodes), unit)),
        _Field("Cluster", 10, VALUES["cluster"]),
        _Field("Comment", 14, lambda job: job.facts.comment),
        _Field("Constraints", 19, job_fields.features),
        _Field("CPUTime", 10, lambda job: duration_text(job.size[0] * int(job.elapsed))),
        _Field("CPUTimeRAW", 10, lambda job: job.size[0] * int(job.elapsed)),
        _Field("Elapsed", 10, lambda job: duration_text(job.elapsed)),
        _Field("ElapsedRaw", 10, lambda job: int(job.elapsed)),
        _Field("Eligible", 19, lambda job: date(_eligible(job), "Unknown")),
        _Field("End", 19, lambda job: date(job.workload.finished_at, "Unknown")),
        _Field("ExitCode", 8, job_fields.exit_text),
        _Field("NCPUS", 10, lambda job: job.size[0]),
        _Field("NNodes", 8, lambda job: job.node_count),
        _Field("NodeList", 15, lambda job: hostlist.compress(job.nodes) or "None assigned"),
        _Field("NTasks", 8, lambda job: job.facts.ntasks),
        _Field("Partition", 10, lambda job: job.partition),
        _Field("Priority", 10, lambda job: job.spec.priority),
        _Field("Reason", 22, lambda job: job.reason),
        _Field("ReqCPUS", 8, lambda job: job.requested[0]),
        _Field("ReqMem", 10, lambda job: size(job.requested[1], unit)),
        _Field("ReqNodes", 8, lambda job: job.node_count),
        _Field("ReqTRES", 10, lambda job: tres(job.requested, job.node_count, unit)),
        _Field("Restarts", 8, lambda job: job.restarts),
        _Field("Start", 19, lambda job: date(job.start, "None" if job.outcome else "Unknown")),
        _Field("State", 10, lambda job: job.recorded_state),
        _Field("Submit", 19, lambda job: date(job.workload.submitted_at, "Unknown")),
        _Field("Suspended", 10, lambda _: duration_text(0)),
        _Field("Timelimit", 10, job_fields.limit_text),
        _Field("TimelimitRaw", 10, lambda job: math.ceil(job.time_limit / 60) or "UNLIMITED"),
        _Field("UID", 6, job_fields.uid_of),
        _Field("User", 9, lambda job: job.workload.owner),
        _Field("WorkDir", 20, lambda job: job.facts.work_dir),
        *(_Field(name, max(10, len(name)), lambda _: "") for name in unknown.split()),
    ]


# Where the row of a job's script differs from the job's own.
_BATCH: Final[Mapping[str, Callable[[Job], object]]] = {
    "JobID": lambda job: f"{job.id}.batch",
    "JobIDRaw": lambda job: f"{job.raw_id}.batch",
    "JobName": lambda _: "batch",
    "State": lambda job: "CANCELLED" if job.outcome == "TIMEOUT" else job.recorded_state,
    "NodeList": lambda job: job.nodes[0],
    **dict.fromkeys(("NNodes", "AllocNodes", "ReqNodes", "NTasks"), lambda _: 1),
    **dict.fromkeys(("AllocCPUS", "NCPUS", "ReqCPUS"), lambda job: job.size[0] // job.node_count),
    **dict.fromkeys(
        ("Partition", "User", "UID", "Timelimit", "TimelimitRaw", "ReqMem", "ReqTRES", "AllocTRES"),
        lambda _: "",
    ),
    **dict.fromkeys(
        ("CPUTime", "CPUTimeRAW", "Comment", "Priority", "Reason", "WorkDir"), lambda _: ""
    ),
}


def _eligible(job: Job) -> float:
    """When a hold or a dependency ended is not recorded."""
    if job.spec.dependencies or job.spec.singleton or job.spec.hold or job.workload.held:
        return 0
    return max(job.workload.submitted_at, job.spec.start_at)


def columns_for(options: Mapping[str, str]) -> list[_Field]:
    """A field's name may be cut short, and may end in %WIDTH or %-WIDTH."""
    unit = "M" if "noconvert" in options else options.get("units", "").upper()
    if unit not in ("", *"KMGTP"):
        raise InvalidInput(f"Invalid unit type '{unit}'; use K, M, G, T or P")
    names = [layout for flag, layout in _LAYOUTS.items() if flag in options]
    names += filter(None, map(options.get, ("format", "fields")))
    fields, columns = _fields(unit), []
    for piece in re.findall(r"[^,\s]+", ",".join(names) or os.getenv("SACCT_FORMAT") or _DEFAULT):
        found = re.fullmatch(r"(\w+)(?:%(-?)([0-9]{1,9}))?", piece)
        name = found[1].lower() if found else "?"
        matches = [field for field in fields if field.heading.lower().startswith(name)]
        if name != "all":
            matches = [field for field in matches if field.heading.lower() == name] or matches[:1]
        if not found or not matches:
            raise InvalidInput(f'Invalid field requested: "{piece}"; `sacct -e` lists the fields')
        width = checked_width(found[3] or "") * (-1 if found[2] else 1)
        for field in fields if name == "all" else matches:
            columns.append(field._replace(width=width or field.width))
        if len(columns) > _MAX_COLUMNS:
            raise InvalidInput(f"a format may have at most {_MAX_COLUMNS:,} fields")
    return columns


def lines(
    table: Iterable[Sequence[str]], columns: Sequence[_Field], options: Mapping[str, str]
) -> Iterator[str]:
    headings = [] if "noheader" in options else [[column.heading for column in columns]]
    if "parsable" in options or "parsable2" in options:
        delimiter = options.get("delimiter") or "|"
        escaped = "".join(f"\\x{ord(character):02x}" for character in delimiter)
        # Lists that gim writes keep their commas, as Slurm's do.
        is_text = [c.heading in ("JobName", "Comment", "WorkDir", "Account") for c in columns]
        for row in (*headings, *table):
            cells = (
                cell.replace(delimiter, escaped) if is_users else cell
                for cell, is_users in zip(row, is_text, strict=True)
            )
            yield delimiter.join(cells) + delimiter * ("parsable2" not in options)
        return
    widths = [column.width for column in columns]
    headings = [[h[: abs(w)] for h, w in zip(row, widths, strict=True)] for row in headings]
    rule = [["-" * abs(width) for width in widths]] * len(headings)
    for row in (*headings, *rule, *table):
        yield "".join(map(_cell, row, widths))


def _cell(text: str, width: int) -> str:
    if len(text) > abs(width):
        text = text[: abs(width) - 1] + "+"
    return (text.ljust(-width) if width < 0 else text.rjust(width)) + " "


def window(options: Mapping[str, str], now: float) -> tuple[float, float]:
    """Slurm's defaults for the start and the end depend on --jobs and --state."""
    today = datetime.fromtimestamp(now)

    def given(name: str, default: float) -> float:
        text = options.get(name)
        return default if text is None else units.moment(text, today, past=True).timestamp()

    midnight = today.replace(hour=0, minute=0, second=0, microsecond=0).timestamp()
    start = given("starttime", 0 if "jobs" in options else now if "state" in options else midnight)
    # "Now" is left open, as the server's clock may be ahead of this one.
    is_instant = "state" in options and "starttime" in options
    end = given("endtime", start if is_instant else math.inf)
    if end < start:
        raise InvalidInput("the start time is after the end time")
    return max(start, 0), math.inf if end >= int(now) else end + 1


def was_there(job: Job, states: set[str], start: float, end: float) -> bool:
    """Whether it was in one of these states, or in any if there are none, during the period."""
    submitted, finished = job.workload.submitted_at, job.workload.finished_at or math.inf
    periods = {"": (submitted, finished), "PENDING": (submitted, job.start or finished)}
    if job.start:
        periods["RUNNING"] = job.start, finished
    if job.recorded_state not in ("PENDING", "RUNNING"):
        periods[job.recorded_state] = (job.workload.finished_at or job.now,) * 2
    elif job.recorded_state not in periods:
        periods[job.recorded_state] = job.now, math.inf  # It is placed, and about to start.
    return any(
        first <= end and last >= start
        for state, (first, last) in periods.items()
        if state in (states or {""})
    )


def main(arguments: Sequence[str]) -> int:
    adding = ("jobs", "format", "user", "name", "state", "accounts", "partition")
    options, operands = selection.read_options(OPTIONS, arguments, adding=adding)
    if operands:
        raise InvalidInput(f"Unknown arguments: {' '.join(operands)}")
    if "helpformat" in options:
        print("\n".join(sorted(field.heading for field in _fields(""))))
        return 0
    columns = columns_for(options)
    asked = [text.partition(".") for text in selection.split_ids(options.get("jobs", ""))]
    if "jobs" in options and not asked:
        raise InvalidInput("--jobs is empty")
    # No step but the script has a record.
    references = selection.parse_references(job for job, _, step in asked if step in ("", "batch"))
    with Client() as client:
        table = []
        for job in _jobs(client, options, references):
            table.append([shown(column.value(job)) for column in columns])
            if "allocations" not in options and job.is_batch and job.start:
                table.append([shown(_BATCH.get(c.heading, c.value)(job)) for c in columns])
    for line in lines(table, columns, options):
        print(line)
    return 0


def _jobs(
    client: Client, options: Mapping[str, str], references: Sequence[selection.JobReference]
) -> list[Job]:
    finder, wanted = selection.Finder(client), selection.filter_of(options, client.whoami)
    states, (start, end) = parse_states(listed(options, "state")), window(options, finder.now)
    if "allusers" in options:
        wanted = wanted._replace(users=())
    elif not wanted.users and "jobs" not in options and (me := client.whoami()) != "root":
        wanted = wanted._replace(users=[me])
    jobs = finder.all_named(references) if "jobs" in options else finder.matching(wanted, start)
    jobs = [job for job in jobs if wanted.matches(job) and was_there(job, states, start, end)]
    if "array" in options or any("_" in reference.workload for reference in references):
        return sorted(jobs, key=lambda job: job.order)
    rows = folded(jobs)
    if wanted.names:
        # Under Slurm an array's last member keeps the array's own id, and Snakemake follows that.
        waiting = {job.raw_id for job in rows if job.indexes}
        for array, last in {job.workload.array_id: job for job in rows}.items():
            last.raw_id = last.raw_id if array in waiting else array or last.raw_id
    return rows
