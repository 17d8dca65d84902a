"""What Slurm's commands read: units, lists, directives, options, patterns and formats."""

import contextlib
import re
import shlex
from datetime import datetime

from instance_manager.client.request.reading import submission_for
from instance_manager.client.request.values import parse_array
from instance_manager.common.errors import InvalidInput
from instance_manager.common.workloads.output_pattern import check_output_pattern, output_path
from instance_manager.slurm import claims, hostlist, ids, labels, sacct, units
from instance_manager.slurm.options import Asked
from instance_manager.slurm.queries import selection, tables
from instance_manager.slurm.sbatch import job, paths, script
from instance_manager.slurm.sbatch.timing import array_of
from instance_manager.slurm.steps.stdio import file_name
from instance_manager.v1.workload_pb2 import Replica, Workload
from tools.fuzz_parsers.engine import Parser

_NOW = datetime(2032, 2, 28, 13, 30)
_FLEET = [claims.NodeOffer(cpus=64, memory_mib=2**18, gpus=8)] * 4
_FIELDS = [tables.Field("i", "jobid", "JOBID", str), tables.Field("j", "name", "NAME", str)]
_SUBMITTER = job.Submitter("ann", 1000, 1000, "login", "/home/ann", {"A": "b"})
_DIRECTIVES = (
    "-N 2 --ntasks-per-node=4 -c2 --gres=gpu:h100:4,fpga:1\n#SBATCH --mem-per-cpu 2G # a comment",
    "--job-name='a b' -o \"%x-%4j.out\" -e e\\%j --open-mode=append --no-requeue -D work",
    "--array=0-9:2%3 --time=1-2:30 --signal=B:USR1@90 --nice=-5 --begin=2030-01-20T12:34",
    "-d afterok:1:2_3,singleton --export=ALL,A,B='c,d' -C a&b=c -x n[1-3] -p main -A lab",
    "--nodes=1-4 -n 8 -G 8 --mem=0 --exclusive --comment=hello",
    "-N2 -B 2:2-4:* --gpus-per-task=1 -w n1,n2 --begin=now+1hour",
    "--ntasks-per-gpu=2 --gpus-per-node=a100:2 --mem-per-gpu=1G --cpus-per-gpu=2 -O",
)


def _units(text):
    found = {}
    for parse in (units.minutes, units.mebibytes, lambda text: units.count(text, "n")):
        with contextlib.suppress(InvalidInput):
            found[parse] = parse(text)
    return found or units.minutes(text)


def _check_units(_, found):
    if (minutes := found.get(units.minutes, 0)) < 10**12:
        assert units.minutes(units.duration_text(60 * minutes)) == minutes
    if (mebibytes := found.get(units.mebibytes, 0)) < 2**30:
        assert units.mebibytes(tables.size(mebibytes * 2**20)) == mebibytes


def _check_date(_, moment):
    assert units.moment(moment.isoformat(), _NOW) == moment
    moment.astimezone().timestamp()  # as sbatch and sacct go on to do


def _check_hosts(_, names):
    assert hostlist.expand(hostlist.compress(names)) == names


def _check_array(_, array):
    """gim's own flag reads the same indexes from their plain list."""
    indexes, _ = array
    assert list(parse_array(",".join(map(str, indexes))).indexes) == indexes


def _check_references(_, references):
    for reference in references:
        array, _, index = reference.workload.partition("_")
        if index and int(array) < 10**8 and int(index) < 10**9:
            assert ids.workload_id(ids.job_id(reference.workload)) == reference.workload


def _directive_words(text):
    return script.directive_words(f"#!/bin/sh\n#SBATCH {text}")


def _check_words(_, words):
    assert _directive_words(shlex.join(word.replace("\\", "\\\\") for word in words)) == words


def _sbatch(text):
    """From a script to what would be sent."""
    text, warn = f"#!/bin/sh\n#SBATCH {text}\ntrue\n", [].append
    script.check(text)
    options = job.options_of(text, [], {}, warn)
    if "/" in options.get("nodelist", "") + options.get("exclude", ""):
        raise InvalidInput("that would read a file which is not the fuzzer's")
    claim = claims.claim_for(options, lambda _: _FLEET, warn)
    batch = job.batch_job(text, [], options, claim, _SUBMITTER, warn)
    given = {key: value for key, value in batch.keywords.items() if value is not None}
    return options, claim, submission_for(batch.command, given | {"inherit_env": False})


def _check_sbatch(_, result):
    options, claim, submission = result
    assert min(claim.nodes, claim.tasks, claim.cpus) > 0
    assert labels.facts_of(submission.spec.labels).name == (options.get("job-name") or "sbatch")


def _output_pattern(text):
    file_name(text, {"j": 7, "x": "name"})
    check_output_pattern(pattern := paths.settled(text, "a%jb", "ann", is_array=True))
    return pattern


def _check_output_pattern(_, pattern):
    """The server and the script's prologue name the same file."""
    workload = Workload(id="7", array_id="7", array_index=7)
    path = output_path(pattern, workload, Replica(parts=[{"node": "7"}]), 0)
    if len(pattern) < 1000 and "$" not in pattern:
        word = re.sub(r'"\$[A-Z_]+"', "7", paths.shell_word(pattern))
        word = re.sub(r'"\$\(printf %0(\d+)d 7\)"', lambda width: "7".zfill(int(width[1])), word)
        assert shlex.split(word) == [path]


def _format(text):
    option, _, value = text.partition(" ")
    if option == "sacct":
        widths = [abs(column.width) for column in sacct.columns_for({"format": value})]
        return [tables.Column(_FIELDS[0], width) for width in widths]
    return tables.chosen_format({"Format" if option == "-O" else "format": value}, "", "", _FIELDS)


def _check_format(text, columns):
    """A job's name cannot start a line."""
    for line in tables.lines(columns, ["a\nb"], has_heading=True):
        assert line.count("\n") <= text.count("\n")


PARSERS = {
    "slurm-units": Parser(
        _units, ("90", "1-2:3:4", "2-", "5:30", "infinite", "16GB", "1025k", "+3"), _check_units
    ),
    "slurm-date": Parser(
        lambda text: units.moment(text, _NOW),
        ("now+1hour", "2030-01-20T12:34:56", "02/29", "013130", "4:00 pm", "noon tomorrow"),
        _check_date,
    ),
    "host-list": Parser(hostlist.expand, ("gpu[01-03,07],login", "a[9-11]b[1-2] c"), _check_hosts),
    "array": Parser(array_of, ("0-99:2%8", "[1,3,5-7]"), _check_array),
    "job-ids": Parser(
        lambda text: selection.parse_references([text]),
        ("15,15_3 1000157318", "15_[2-8:2,9%4]", "15_*"),
        _check_references,
    ),
    "directive-words": Parser(_directive_words, _DIRECTIVES, _check_words),
    "sbatch": Parser(_sbatch, _DIRECTIVES, _check_sbatch, errors=(InvalidInput, Asked)),
    "output-pattern": Parser(
        _output_pattern,
        ("logs/%x-%4j.out", "%A_%3a 'on' %N%%", "%u%s%2t%n%q"),
        _check_output_pattern,
    ),
    "format": Parser(
        _format,
        ("-o %.18i|%-9j %#j", "-o %all", "-O JobID:.8|,name", "sacct JobID%-20,state,all"),
        _check_format,
    ),
}
