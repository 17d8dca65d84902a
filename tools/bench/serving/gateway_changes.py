"""Streams through a gateway during a roll-out, a scale-down and the leader's death, on two servers
that share Redis."""

import sys

from tests.support.processes import address_of, health
from tests.support.waiting import wait_until
from tools.bench.report import Row, main
from tools.bench.sites import scratch_site
from tools.serving import harness
from tools.serving.harness import CHAT, MODEL, Load, await_exit, replica_pids

# The long streams last 4 s, so they are cut if a leaving replica gets only the shortest wait.
CALLERS = [(3, 0.04)] * 24 + [(21, 0.2)] * 8


def measure(quick: bool) -> list[Row]:
    with scratch_site("redis") as site:
        leader = site.server()
        site.standby()
        harness.start_node(site)
        client = site.client()

        def apply(version, replicas, *flags):
            harness.apply(site, "chat", *flags, version=version, replicas=replicas, serves=[MODEL])

        key, replicas = client.create_api_key(), 2 if quick else 3
        apply(1, replicas, "--wait")
        _, gateway = harness.start_gateway(site)
        with Load(f"http://{gateway}{CHAT}", key, CALLERS) as load:
            old = replica_pids(site)
            apply(2, replicas, "--wait")
            await_exit(site, old)
            client.scale("chat", replicas - 1)
            wait_until(lambda: len(replica_pids(site)) == replicas - 1, 90, 0.2)
            # The leader dies in the middle of another roll-out, which the standby must finish.
            old = replica_pids(site)
            apply(3, replicas - 1)
            wait_until(lambda: load.by_version["3"], 60, 0.05)
            assert health(address_of(site.data)), "the first server no longer leads"
            leader.crash()
            client.wait("chat", until="rolled out", timeout=120)
            await_exit(site, old)
            wait_until(lambda: quick or load.total >= 10_000, 120, 0.1)
    assert load.by_version.keys() == {"1", "2", "3"}, load.by_version
    for failure in load.failures[:10]:
        print(failure, file=sys.stderr)
    failed, title = len(load.failures), "Gateway: failed in roll-outs, a scale-down and a failover"
    return [Row(title, failed, "sent", load.total, "", failed / load.total, "none", not failed)]


if __name__ == "__main__":
    main(measure)
