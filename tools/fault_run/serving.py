"""A service that is rolled over again and again, its callers, and the verdict on their requests."""

import contextlib
import http.client
import json
import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

from instance_manager.common.errors import Unavailable

SERVICE, MODEL = "echo", "echo-model"
REPLICA = str(Path(__file__).with_name("replica.py"))
CALLERS = 3
# Longer than the gateway lets a request wait for a replica.
_TIMEOUT_SECONDS = 400
_ROLL_OUT_SECONDS = 20


class Request(NamedTuple):
    id: str
    asked_at: float
    ended_at: float
    # Empty if the right reply came whole.
    failure: str


def start_service(client, witnessed):
    service = client.submit(
        [sys.executable, "-S", REPLICA, str(witnessed)],
        kind="service",
        name=SERVICE,
        project=SERVICE,
        serves=[MODEL],
        replicas=2,
        gpus=1,
        readiness="tcp",
        priority=10,
        inherit_env=False,
    )
    return client.wait(service, until="rolled out", timeout=120)


def roll_over(client, service, stop):
    """This is no fault, so it excuses no failure."""
    while not stop.wait(_ROLL_OUT_SECONDS):
        with contextlib.suppress(Unavailable):
            client.restart(service)


def call_until(stop, address, key, caller):
    """One request after another, by either kind of path. None is sent twice."""
    dice, requests = random.Random(caller), []
    headers = {"Authorization": f"Bearer {key}"}
    while not stop.wait(0.2):
        name, asked_at = f"request-{caller}-{len(requests)}", time.time()
        path = dice.choice((f"/services/{SERVICE}/echo", "/v1/echo"))
        # Some outlast the 2 s for which any leaving replica is kept.
        body = json.dumps({"model": MODEL, "id": name, "seconds": dice.choice((0, 0, 0.5, 2))})
        connection = http.client.HTTPConnection(address, timeout=_TIMEOUT_SECONDS)
        try:
            connection.request("POST", path, body, headers)
            reply = connection.getresponse()
            got = reply.status, reply.read().decode()
            failure = "" if got == (200, name) else f"the reply was {got}"
        except (OSError, http.client.HTTPException) as error:
            failure = repr(error)
        finally:
            connection.close()
        requests.append(Request(name, asked_at, time.time(), failure))
    return requests


def judge_requests(verdict, requests, ledger, service, outages):
    """`outages` are the spans of time in which the gateway or a replica was being killed."""
    known = {each.attempt_id for each in (*service.replicas, *service.ended, *service.earlier)}
    verdict.add_witnessed(SERVICE, ledger[SERVICE])
    stops = [line for line in ledger[SERVICE] if line.what == "stopped"]
    verdict.tally["replicas were stopped"] += len(stops)
    # A replica whose placement the store has lost is stopped with no drain.
    undrained = [
        (line.at, line.at)
        for line in stops
        if line.attempt not in known and verdict.failed_over(0, line.at)
    ]
    for name, asked_at, ended_at, failure in requests:
        times = len(ledger[name])
        if times > 1 or not (times or failure):
            verdict.violations.append(f"{name}: replicas processed it {times} times")
        if not failure:
            verdict.tally["requests were answered"] += 1
        elif any(began <= ended_at and asked_at <= end for began, end in (*outages, *undrained)):
            verdict.tally["requests failed in a fault of the gateway or a replica"] += 1
        else:
            verdict.violations.append(f"{name}: no fault explains that {failure}")
