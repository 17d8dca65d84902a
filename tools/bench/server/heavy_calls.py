"""How long one user's small job takes to start while another user makes the heaviest legal calls.

A real server on SQLite has 300 simulated agents of eight GPUs. During each heavy call, and until
the server has dealt with all that the call stored, a second user submits one small job after
another. Each is timed by the wall clock, from before its submit until it is reported running. Every
call's worst delay is printed, and the worst of all, at the standard speed of reference.py, is the
result. A call that is not over within 180 s counts as a delay of that long, and ends the run. With
--quick, the calls are a fifth of the size.

The last call has a higher priority than the small jobs, which may therefore start only once all of
its jobs have been given their places. It has a row of its own.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

from instance_manager.client.request import submission_of
from tools.bench.reference import STANDARD_LIMIT, Reference
from tools.bench.report import Row, at_most, main
from tools.bench.server.swarm import Swarm
from tools.bench.sites import cpu_seconds, is_busy, scratch_site

AGENTS = 300
PAUSE_SECONDS = 0.2
DEADLINE_SECONDS = 180
AHEAD = "submit an array that starts ahead of it"


def job(**options):
    return submission_of({"command": ["work"], "inherit_env": False, **options})


def heavy_calls(client, admin, shrink):
    """Yields each call's name and the call. What a call stores stays there for the later ones."""
    most, many = 10_000 // shrink, 2_000 // shrink

    def submit(jobs):
        return lambda: client._submit(jobs, False)

    def array(name, **options):
        return [job(name=name, array=f"1-{most}", **options)]

    # No node has these labels, so such jobs wait, and leave room for the small ones.
    waits = {"node_labels": {"rack": "none"}, "wait_for_nodes": True}
    yield f"submit {most:,} jobs", submit([job(gpus=1, **waits)] * most)
    yield f"submit an array of {most:,}", submit(array("done", **waits))
    yield "cancel that array", lambda: client.cancel("done")
    after = [job(after_any="done", **waits)] * many
    yield (
        f"dry run of {many:,} jobs after it",
        lambda: client._explain(dry_run=after[0], earlier=after[1:]),
    )
    yield f"submit {many:,} jobs after it", submit(after)
    yield f"submit {many:,} replicas", submit([job(name="wide", gpus=1, replicas=many)])
    gang = job(gpus=8, nodes=AGENTS - 1)
    yield f"dry run of a job on {AGENTS - 1} nodes", lambda: client._explain(dry_run=gang)
    yield "cancel those replicas", lambda: client.cancel("wide")
    yield f"submit an array of {most:,} that all start", submit(array("runs", cpus=0.01))
    yield "cancel that running array", lambda: client.cancel("runs")
    widest = job(name="widest", array="1-10", replicas=many, cpus=1)
    yield f"submit 10 jobs of {many:,} replicas", submit([widest])
    yield "cancel those 10", lambda: client.cancel("widest")

    yield "submit an array to wait for", submit(array("big", **waits))
    needs = ["big", "done", *client.show("big").members[:998]]
    yield "submit an array after 200 others", submit(array("late", after_any=needs[:200], **waits))
    yield (
        f"submit {many:,} jobs after {len(needs):,} others",
        submit([job(after_any=needs, **waits)] * many),
    )
    yield "cancel what they all wait for", lambda: client.cancel("big")
    yield "list the queue", client.queue
    variations = {
        "sizes": lambda n: {"memory": f"{1_000_000 + n}M", "node_labels": {}},
        "time limits": lambda n: {"time": f"{1 + n}m"},
        "labels": lambda n: {"node_labels": {"rack": str(n)}},
    }
    for what, options in variations.items():
        jobs = [job(gpus=1, **waits | options(n)) for n in range(most)]
        yield f"submit {most:,} jobs of different {what}", submit(jobs)
    yield "list the queue with those", client.queue
    yield AHEAD, lambda: admin._submit(array("ahead", cpus=1, priority=1), False)


def start_delay(server, client):
    """By the wall clock, and in the CPU time that the server used meanwhile."""
    began, cpu = time.monotonic(), cpu_seconds(server)
    small = client.submit(["sleep", "0.1"], gpus=1, inherit_env=False)
    client.wait(small, until="running")
    return time.monotonic() - began, cpu_seconds(server) - cpu


def worst_delay(server, client, heavy):
    """The server counts as done once it has been idle after two small jobs in a row."""
    delays, idle_pauses = [], 0
    while idle_pauses < 2:
        delays.append(start_delay(server, client))
        # The small job's own end may fill the first pause.
        is_idle = heavy.done() and not all(is_busy(server, PAUSE_SECONDS) for _ in range(3))
        idle_pauses = idle_pauses + 1 if is_idle else 0
    heavy.result()
    return max(delays)


def measure(quick: bool) -> list[Row]:
    delays = {}
    # Closing the site ends the calls that are still open, and with them the threads.
    with ThreadPoolExecutor(2) as threads, scratch_site() as site:
        server = site.server()
        heavy, small = site.client(site.token("heavy")), site.client(site.token("small"))
        with Swarm(site.data / "agent.yaml", AGENTS) as swarm:
            swarm.wait_for("connected", AGENTS)
            for name, call in heavy_calls(heavy, site.client(), 5 if quick else 1):
                with Reference().sampling() as reference:
                    before = cpu_seconds(server)
                    timing = threads.submit(worst_delay, server, small, threads.submit(call))
                    if not wait([timing], DEADLINE_SECONDS).done:
                        return [_row(f"not over in time: {name}", DEADLINE_SECONDS)]
                (delay, during), spent = timing.result(), cpu_seconds(server) - before
                delays[name] = reference.standard(delay)
                cpu = f"{during:.2f} s of CPU meanwhile, {spent:.1f} s in all"
                print(f"{delay:5.2f} s: {name} ({cpu})", file=sys.stderr)
    behind = delays.pop(AHEAD)
    worst = max(delays, key=delays.get)
    return [_row(worst, delays[worst]), _row(AHEAD, behind)]


def _row(call, seconds):
    return at_most(f"A small job's worst start ({call})", seconds, STANDARD_LIMIT, 1, "s")


if __name__ == "__main__":
    main(measure)
