"""How long the first request to a service at zero replicas waits, beyond the replica's own
start-up: from its shell's first command until it listens."""

import json
import random
import statistics
import sys
import time

from tests.support.waiting import wait_until
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site
from tools.serving import harness


def added_ms(gateway, name, key):
    began = time.monotonic()
    status, body = harness.get(gateway, f"/services/{name}/", key)
    waited = time.monotonic() - began
    assert status == 200, body
    start_up = json.loads(body)["start_up_seconds"]
    assert start_up < waited, "the replica was there before the request"
    return 1000 * (waited - start_up)


def measure(quick: bool) -> list[Row]:
    with scratch_site() as site:
        site.server()
        harness.start_node(site)
        client, names = site.client(), [f"model-{index}" for index in range(3 if quick else 7)]
        key, draw = client.create_api_key(), random.Random(0)
        for name in names:
            # Start-ups differ, so that none of gim's timers is always lucky or unlucky.
            scaling = {"min": 0, "max": 1, "target": 1, "idle_after": "1s"}
            harness.apply(site, name, load_seconds=draw.uniform(0, 2), autoscale=scaling)
        _, gateway = harness.start_gateway(site)
        wait_until(lambda: not any(client.show(name).replicas for name in names), 90, 0.2)
        added = [added_ms(gateway, name, key) for name in names]
    print("From zero, in ms:", *(f"{each:.0f}" for each in added), file=sys.stderr)
    title = "Gateway: from zero, beyond the start-up, median"
    return [at_most(title, statistics.median(added), "limit", 300, "ms")]


if __name__ == "__main__":
    main(measure)
