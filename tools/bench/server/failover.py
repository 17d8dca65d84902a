"""The seconds from a signal to the leader until each kind of caller is served by the standby. Two
servers share a real Redis, with the default timers. Of several rounds, the longest time counts."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import address_of, health, until_exists
from tests.support.waiting import wait_until
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site
from tools.serving import harness

# With the limit in seconds. After a crash, an agent may be in a back-off of up to 2 s.
SIGNALS = {"frozen": (signal.SIGSTOP, 7), "killed": (signal.SIGKILL, 8)}


def until(condition):
    return wait_until(condition, 60, 0.02)


def one_failover(number):
    """By what was waited for, how long it took."""
    with ThreadPoolExecutor(8) as threads, scratch_site("redis") as site:
        leader, _ = site.server(), site.standby()
        agent, (_, gateway) = harness.start_node(site), harness.start_gateway(site)
        standby, client = address_of(site.folder / "standby"), site.client()
        job = client.wait(client.submit(until_exists(site.folder / "go")), until="running")
        watch = site.client().watch_workloads()
        next(watch)
        assert health(site.address), "the first server no longer leads"

        def gateway_follows():
            """It can learn of a new key only from the new leader."""
            until(lambda: health(standby))
            key = site.client().create_api_key()
            until(lambda: harness.get(gateway, "/v1/models", key)[0] == 200)

        def timed(step):
            step()
            return time.monotonic()

        steps = {
            "the standby leads": lambda: until(lambda: health(standby)),
            "a new client's submit": lambda: site.client().submit(["true"], hold=True),
            "a connected client's submit": lambda: client.submit(["true"], name="next", hold=True),
            "a watch": lambda: next(
                u for u in watch if any(w.spec.name == "next" for w in u.changed.values())
            ),
            "an agent": lambda: until(
                lambda: f"to the server at {standby}" in agent.log.read_text()
            ),
            "a gateway": gateway_follows,
        }
        # The job ends after the signal, so this also needs the agent's report to the new leader.
        ends = {"a blocked wait": threads.submit(timed, lambda: client.wait(job))}
        time.sleep(1)  # The call has then been open for a while, as a long wait's would have.
        began = time.monotonic()
        leader.send_signal(number)
        (site.folder / "go").touch()
        ends |= {name: threads.submit(timed, step) for name, step in steps.items()}
        return {name: end.result(90) - began for name, end in ends.items()}


def measure(quick: bool) -> list[Row]:
    rows = []
    for fate, (number, limit) in SIGNALS.items():
        rounds = [one_failover(number) for _ in range(1 if quick else 5)]
        for name in rounds[0]:
            longest = max(times[name] for times in rounds)
            rows.append(at_most(f"Leader {fate}: {name}", longest, "limit", limit, "s"))
    return rows


if __name__ == "__main__":
    main(measure)
