"""The verdict on usage: each project is charged once for each attempt that the store knows of."""

from collections import Counter

_TOLERANCE_SECONDS = 0.01


def held_between(workloads):
    """The least and the most GPU-seconds that these finished workloads held, by project."""
    least, most = Counter(), Counter()
    for workload in workloads:
        spec = workload.spec
        attempts = [*workload.earlier, *workload.ended]
        # The store does not say when it heard of an attempt's end, unless the job finished then.
        is_exact = len(attempts) == 1 and not spec.keep
        for attempt in attempts:
            gpus = spec.resources.gpus * len(attempt.parts)
            end = workload.finished_at if is_exact else max(attempt.exit.at, attempt.placed_at)
            least[spec.project] += gpus * (end - attempt.placed_at)
            most[spec.project] += gpus * (workload.finished_at - attempt.placed_at)
    return least, most


def judge_usage(verdict, jobs, totals, report):
    """`totals` are the accounts of `gim usage`, and `report` is the ledger's."""
    least, most = held_between(jobs)
    accounts, ledger = Counter(), Counter()
    for row in totals:
        accounts[row.project] += row.gpu_seconds
    for row in report.gpus:
        ledger[row.project] += row.held_gpu_seconds
    for project in most:
        low, high = least[project] - _TOLERANCE_SECONDS, most[project] + _TOLERANCE_SECONDS
        for name, charged in (("account", accounts[project]), ("ledger", ledger[project])):
            if not low <= charged <= high:
                verdict.violations.append(
                    f"the project {project!r} held {low:.2f} to {high:.2f} GPU-seconds, "
                    f"and its {name} has {charged:.2f}"
                )
        verdict.tally["projects' usage was checked"] += 1
