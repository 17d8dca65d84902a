"""`squeue`: the jobs that wait or run."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Final

from instance_manager import Client, InvalidInput
from instance_manager.slurm.options import harmless, honoured, refused
from instance_manager.slurm.queries import selection, tables
from instance_manager.slurm.queries.job_fields import FIELDS, SORT_KEYS
from instance_manager.slurm.queries.jobs import LIVE_STATES, folded, parse_states
from instance_manager.slurm.queries.selection import listed

USAGE: Final = "squeue [OPTIONS]"
OPTIONS: Final = [
    *honoured("j|jobs[=] u|user= users= me n|name= A|account= accounts= p|partition= w|nodelist="),
    *honoured("t|states=", "finished jobs are listed for five minutes"),
    *honoured("o|format= O|Format= h|noheader l|long S|sort= r|array i|iterate="),
    *honoured("start", "only a --begin time is shown; `gim why` estimates others"),
    *honoured("a|all hide local", "no partition is hidden, and there is one cluster"),
    *selection.CLUSTERS,
    *selection.VERBOSE,
    *harmless("federation sibling", "there is one cluster"),
    *harmless("noconvert array-unique P|priority", "it changes only the layout"),
    *refused("q|qos= L|licenses= R|reservation=", "jobs have none; filter by --account or --name"),
    *refused("s|steps[=]", "gim keeps no record of steps"),
    *refused("json yaml", "use `gim queue --json`"),
]
_VARIABLES: Final = {
    "SQUEUE_ACCOUNT": "account",
    "SQUEUE_ARRAY": "array",
    "SQUEUE_LICENSES": "licenses",
    "SQUEUE_NAMES": "name",
    "SQUEUE_PARTITION": "partition",
    "SQUEUE_QOS": "qos",
    "SQUEUE_SORT": "sort",
    "SQUEUE_STATES": "states",
    "SQUEUE_USERS": "user",
}
_DEFAULT: Final = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LAYOUTS: Final = {
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}


def main(arguments: Sequence[str]) -> int:
    defaults = selection.from_variables(os.environ, _VARIABLES)
    options, operands = selection.read_options(OPTIONS, arguments, defaults)
    if operands[1:] or (operands and options.get("jobs") != ""):
        raise InvalidInput(f"Unrecognized option: {operands[-1]}")
    references = selection.parse_references([options.get("jobs", ""), *operands])
    layout = next((text for name, text in _LAYOUTS.items() if name in options), "")
    variable = "" if layout else "SQUEUE_FORMAT"
    columns = tables.chosen_format(options, variable, layout or _DEFAULT, FIELDS)
    with Client() as client:
        return tables.repeat(options, lambda: _report(client, options, references, columns))


def _report(
    client: Client,
    options: Mapping[str, str],
    references: Sequence[selection.JobReference],
    columns: Sequence[tables.Column],
) -> int:
    usual = {"PENDING"} if "start" in options else LIVE_STATES
    states = parse_states(listed(options, "states")) or usual
    finder, wanted = selection.Finder(client), selection.filter_of(options, client.whoami)
    finished = not states <= LIVE_STATES
    if len(references) == 1:
        if (jobs := finder.named(references[0], finished=finished)) is None:
            print(f"slurm_load_jobs error: {selection.INVALID_ID}", file=sys.stderr)
            return 1
    elif references:
        jobs = finder.all_named(references, finished=finished)
    else:
        jobs = finder.matching(wanted, finder.now - selection.MIN_JOB_AGE if finished else None)
    jobs = [job for job in jobs if job.state in states and wanted.matches(job)]
    names_members = any("_" in reference.workload for reference in references)
    is_flat = "array" in options or names_members
    rows = sorted(jobs, key=lambda job: job.order) if is_flat else folded(jobs)
    tables.sort(rows, options.get("sort", "S" if "start" in options else "P,t,-p"), SORT_KEYS)
    for line in tables.lines(columns, rows, "noheader" not in options):
        print(line)
    return 0
