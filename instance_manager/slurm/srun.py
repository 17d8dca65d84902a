"""`srun`: run tasks across a job's nodes, or outside a job, in an allocation of their own."""

import functools
import os
import time
from collections.abc import Callable, Mapping
from typing import Final

import instance_manager as gim
from instance_manager.slurm import ids, labels, messages, units
from instance_manager.slurm.steps import table, variables
from instance_manager.slurm.steps.layout import Node, Rank, StepShape
from instance_manager.slurm.steps.ledger import Ledger
from instance_manager.slurm.steps.stdio import Input, Outputs
from instance_manager.slurm.steps.watchdog import StepWatchdog, patiently

OPTIONS: Final = table.OPTIONS
USAGE: Final = "srun [OPTIONS] COMMAND [ARGUMENTS]"

_RETRY_SECONDS: Final = 0.2
# What %a gives outside an array.
_NO_INDEX: Final = 4_294_967_294


def main(arguments: list[str]) -> int:
    options, command = table.read(arguments, os.environ)
    units.minutes(options.get("time", "0"))
    workload_id = ids.workload_id(options["jobid"]) if "jobid" in options else ""
    is_inside = workload_id == os.environ.get("GIM_WORKLOAD_ID")
    # The watchdog shares the ledger's locks, so a killed step's GPUs are held until it has gone.
    ledger = Ledger(os.environ["GIM_ATTEMPT_ID"]) if is_inside else None
    watchdog = StepWatchdog()
    client = gim.Client()  # It is left open, as threads may be using it when srun gives up.
    if not workload_id:
        from instance_manager.slurm.steps.allocation import allocation

        with allocation(client, options, command, watchdog) as held:
            held.code = _run_step(client, held.job, held.options, command, held.env, None, None)
        return held.code
    job = patiently(lambda: client.show(workload_id), lambda: is_inside)
    return _run_step(client, job, options, command, os.environ, ledger, watchdog)


def _run_step(
    client: "gim.Client",
    job: "gim.Workload",
    options: Mapping[str, str],
    command: list[str],
    env: Mapping[str, str],
    ledger: Ledger | None,
    watchdog: StepWatchdog | None,
) -> int:
    from instance_manager.slurm.steps.running import Step

    number, nodes = ids.job_id(job.id), _nodes_of(job, env["GIM_ATTEMPT_ID"] if ledger else "")
    say = (lambda _: None) if "quiet" in options else messages.say
    try:
        shape = StepShape(options, nodes, lambda text: say(f"Warning: {text}"))
    except gim.InvalidInput as error:
        raise gim.InvalidInput(f"Unable to create step for job {number}: {error}") from None
    step = ledger.next_step() if ledger else 0
    ranks = shape.place(nodes)
    assert ranks
    if "overlap" not in options and watchdog:
        if ledger and env.get("GIM_NODE") == nodes[0].name:
            ranks = _wait_for(functools.partial(ledger.take, shape, nodes), number, say)
        elif options.keys() & {"exact", "exclusive"} and any(rank.gpus for rank in ranks):
            raise gim.InvalidInput(
                "--exact and --exclusive keep steps apart only from the job's first node; run "
                "srun in the job's script, or add --overlap to share the GPUs"
            )
    base = variables.exported(options.get("export", "ALL"), env)
    if not ledger:
        base = {k: v for k, v in base.items() if not _is_of_another_job(k, bool(watchdog))}
    base = variables.of_job(job, nodes) | _as_text(base)
    cpus = {
        r.node.part: len((r.node if shape.is_exact else nodes[r.node.part]).cpus) for r in ranks
    }
    envs = variables.of_tasks(base, options, step, ranks, cpus)
    tasks, source = _tasks_for(job, options, command, step, ranks, envs, len(nodes[0].gpus))
    names, is_job_stopping = (
        [r.node.name for r in ranks],
        watchdog.has_ended if watchdog else lambda: False,
    )
    running = Step(f"{number}.{step}", tasks, names, options, is_job_stopping)
    if watchdog:
        listed = [(task.id, task.part) for task in tasks]
        watchdog.tell(job=job.id, attempt=job.replicas[0].attempt_id, tasks=listed)
    source.start(running.has_ended)
    code = running.run(client, job)
    if watchdog and running.is_clean:
        watchdog.tell()
    return code


def _nodes_of(job: "gim.Workload", attempt_id: str) -> list[Node]:
    """It also drops the job's other attempts from the record, so that tasks run in this one."""
    attempts = [each for each in job.replicas if attempt_id in ("", each.attempt_id)]
    if not attempts or job.finished_at:
        raise gim.WrongState(f"Job {ids.job_id(job.id)} is not running")
    latest = max(attempts, key=lambda each: each.placed_at).attempt_id
    for place in reversed(range(len(job.replicas))):
        if job.replicas[place].attempt_id != latest:
            del job.replicas[place]
    return [
        Node(n, part.node, range(max(1, part.claim.cpu_milli // 1000)), range(len(part.claim.gpus)))
        for n, part in enumerate(job.replicas[0].parts)
    ]


def _wait_for(
    take: Callable[[], list[Rank] | None], job: str, say: Callable[[str], None]
) -> list[Rank]:
    if ranks := take():
        return ranks
    say(f"Job {job} step creation temporarily disabled, retrying (Requested nodes are busy)")
    while not (ranks := take()):
        time.sleep(_RETRY_SECONDS)
    say(f"Step created for job {job}")
    return ranks


def _is_of_another_job(name: str, has_jobid: bool) -> bool:
    return name == "GIM_JOB_CREDENTIALS" or (has_jobid and name.startswith("SLURM_"))


def _as_text(env: Mapping[str, str]) -> dict[str, str]:
    passed = {}
    for name, value in env.items():
        try:
            (name + value).encode()
            passed[name] = value
        except UnicodeError:
            messages.warn(f"the variable {name} is not UTF-8, so the tasks do not get it")
    return passed


def _tasks_for(
    job: "gim.Workload",
    options: Mapping[str, str],
    command: list[str],
    step: int,
    ranks: list[Rank],
    envs: list[dict[str, str]],
    gpus: int,
) -> tuple[list["gim.Task"], Input]:
    from instance_manager.slurm.steps.running import terminal_size

    folder = os.path.abspath(options.get("chdir", "."))  # noqa: PTH100
    if has_terminal := "pty" in options:  # As under Slurm, only the first task has the terminal.
        options = {"input": "0", "output": "0", "error": "0", "unbuffered": ""}
    # The script's own file may be a task's too, as under submitit.
    usual_mode = "a" if job.spec.output and not job.spec.truncate else "t"
    truncate = options.get("open-mode", usual_mode).lower().startswith("t")
    outputs = Outputs(options, folder, len(ranks), truncate)
    source, number = Input(options.get("input", "all"), folder), int(ids.job_id(job.id))
    of_step = {
        "j": number,
        "J": f"{number}.{step}",
        "s": step,
        "A": int(job.array_id or number),
        "a": job.array_index if job.array_id else _NO_INDEX,
        "u": job.owner,
        "x": labels.facts_of(job.spec.labels).name or job.spec.name,
    }
    tasks = []
    for n, (rank, env) in enumerate(zip(ranks, envs, strict=True)):
        fields = of_step | {"t": n, "n": rank.node_id, "N": rank.node.name}
        stdout, stderr = outputs.of_task(n, fields)
        task = gim.Task(
            command,
            part=rank.node.part,
            env=env,
            working_dir=folder,
            hidden_gpus=[place for place in range(gpus) if place not in rank.gpus],
            gpu_variables=["SLURM_STEP_GPUS"] * bool(rank.gpus),
            stdin=source.of_task(n, fields),
            stdout=stdout,
            stderr=stderr,
            truncate=truncate,
            terminal=terminal_size() if has_terminal and not n else None,
        )
        tasks.append(task)
    return tasks, source
