"""What `sbatch` and `srun` remember of a job for the other commands, in its workload's labels."""

import itertools
import re
from collections.abc import Mapping
from typing import Final, NamedTuple
from urllib.parse import quote, unquote

_PREFIX: Final = "slurm/"
_MAX_VALUE: Final = 256
_MAX_NAME: Final = 128


class JobFacts(NamedTuple):
    """Each is empty where it does not apply, as all are for an ordinary gim job."""

    # As the user wrote it. The workload's own name leaves out what gim's names cannot hold.
    name: str = ""
    # The script's path. It is empty for --wrap and standard input.
    command: str = ""
    work_dir: str = ""
    comment: str = ""
    # Absolute paths, with Slurm's patterns still in them.
    stdin: str = ""
    stdout: str = ""
    stderr: str = ""
    ntasks: str = ""
    cpus_per_task: str = ""
    # "0" after --no-requeue.
    requeue: str = ""


def workload_name(name: str) -> str:
    """A job's name as gim can hold it: not too long, and not like an id."""
    return (f"job-{name}" if re.fullmatch("[0-9]+(_[0-9]+)?", name) else name)[:_MAX_NAME]


def to_labels(facts: JobFacts) -> dict[str, str]:
    """A value that is too long for one label goes on in KEY.1, KEY.2 and so on."""
    labels = {}
    for field, value in facts._asdict().items():
        text = quote(value, "/+@:", errors="surrogateescape")
        for piece, start in enumerate(range(0, len(text), _MAX_VALUE)):
            labels[_key(field, piece)] = text[start : start + _MAX_VALUE]
    return labels


def facts_of(labels: Mapping[str, str]) -> JobFacts:
    def read(field: str) -> str:
        pieces = (labels.get(_key(field, piece), "") for piece in itertools.count())
        return unquote("".join(itertools.takewhile(bool, pieces)), errors="surrogateescape")

    return JobFacts(*map(read, JobFacts._fields))


def _key(field: str, piece: int) -> str:
    return _PREFIX + field.replace("_", "-") + (f".{piece}" if piece else "")
