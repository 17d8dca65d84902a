"""What must hold whatever the server has accepted. Each check raises Broken."""

import contextlib
import functools
import io
import json
import os
import time
import urllib.request
from unittest import mock

import grpc
import typer

from instance_manager import Workload, WrongState
from instance_manager.cli.main import app
from instance_manager.v1.cluster_service_pb2 import Finding
from instance_manager.v1.workload_service_pb2 import WaitWorkloadRequest

WITNESS_LABELS = {"witness": "yes"}
LISTINGS = ("queue", "nodes", "gpus", "pools", "instances", "instances --cluster external")
LISTINGS += ("history", "usage", "pressure", "reservations", "events", "token list", "top")


class Broken(Exception):
    """The server has broken a promise."""


def small_job_runs(rig, seconds):
    """Returns how long it took. Its node takes only admins' work, so the fuzzer cannot fill it."""
    began = time.monotonic()
    job = rig.admin.submit(["exit"], gpus=1, node_labels=WITNESS_LABELS, inherit_env=False)
    try:
        ended = rig.rpc("WaitWorkload")(WaitWorkloadRequest(workload=job.id), timeout=seconds)
    except grpc.RpcError:
        ended = rig.admin.show(job)
    if ended.state != Workload.SUCCEEDED:
        state = Workload.State.Name(ended.state)
        raise Broken(f"another user's small job is {state} after {seconds} s: {ended.reason}")
    return time.monotonic() - began


def listings_are_json(rig, workloads):
    about = [f"{command} {each}" for each in workloads for command in ("show", "why")]
    for command in (*LISTINGS, *about):
        _parsed(f"gim {command}", _gim(rig, command))
    headers = {"Authorization": f"Bearer {rig.credentials.token}"}
    request = urllib.request.Request(f"{rig.server.web_url.rstrip('/')}/overview", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        _parsed("the web overview", reply.read())


def forced_cancel_frees_everything(rig, seconds):
    for key in {workload.array_id or workload.id for workload in rig.admin.queue()}:
        # This means that an agent has not stated the capability. These honour it all the same.
        with contextlib.suppress(WrongState):
            rig.admin.cancel(key, force=True)
    deadline = time.monotonic() + seconds
    while held := [h.workload_id for node in rig.admin.nodes() for h in node.holders]:
        if time.monotonic() > deadline:
            raise Broken(f"{seconds} s after a forced cancel, these hold claims: {held[:10]}")
        time.sleep(0.01)
    if left := [workload.id for workload in rig.admin.queue()]:
        raise Broken(f"after a forced cancel, these have not finished: {left[:10]}")


def nothing_is_set_aside(rig):
    findings = _parsed("gim check", _gim(rig, "check"))["findings"]
    kinds = map(Finding.Kind.Name, (Finding.SET_ASIDE, Finding.DOUBLE_BOOKING))
    if faults := [each for kind in kinds for each in findings if each["kind"] == kind]:
        raise Broken(f"gim check found {faults[:3]}")


@functools.cache
def _command_line():
    return typer.main.get_command(app)


def _gim(rig, command):
    """The real command, in this process, as starting one for each listing would take seconds."""
    with (
        mock.patch.dict(os.environ, GIM_CREDENTIALS=str(rig.server.admin_credentials)),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            _command_line().main([*command.split(), "--json"], "gim", standalone_mode=False)
        except Exception as error:
            raise Broken(f"gim {command} failed: {error!r}") from error
    return output.getvalue()


def _parsed(what, text):
    def refuse(constant):
        raise ValueError(f"it holds {constant}")

    try:
        return json.loads(text, parse_constant=refuse)
    except ValueError as error:
        raise Broken(f"{what} is not valid JSON: {error}") from None
