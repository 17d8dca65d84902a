"""A server and a gateway, with every kind of caller and some work for them to ask about."""

import contextlib
import re
from types import SimpleNamespace

import grpc

from instance_manager.common.capabilities import AGENT_CAPABILITIES
from instance_manager.common.credentials import load_credentials
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.job_tokens import job_token
from instance_manager.controller.commands.tokens import instance_token
from instance_manager.state.tables import InstanceTable
from instance_manager.v1.instance_pb2 import Instance
from tests.support.agents import HandAgent
from tests.support.web_fleet import stored_fleet

# Each token's name and role.
_CREATED = {
    "revoked admin": ("leaver", "admin"),
    "viewer": ("screen", "viewer"),
    "viewer named ada": ("ada", "viewer"),
    "ada": ("ada", "user"),
    "bob": ("bob", "user"),
    "user named root": ("root", "user"),
    "root": ("root", "admin"),
    "node a": ("a", "agent"),
    "node b": ("b", "agent"),
    "gateway": ("ada", "gateway"),
}
_NODE = {"address": "127.0.0.1", "capabilities": list(AGENT_CAPABILITIES)}
_OWNERS = (Caller("ada", is_admin=False), Caller("root", is_admin=True))


@contextlib.contextmanager
def fleet_with_callers(folder):
    """Its `tokens` are by caller. Nothing runs, and no attempt ends, whatever is called.

    Ada and the admin root each have a job on the node `a`, a service NAME-ready that has an
    endpoint, and NAME-stopped and NAME-spare that have none. Ada also has an array.
    """
    made = SimpleNamespace(tokens={}, jobs={})
    with stored_fleet(folder, lambda world: _fill(world, made)) as site:
        files = {who: site.token(*token) for who, token in _CREATED.items()}
        files["shared agent"] = site.data / "agent.yaml"
        site.tokens = {who: load_credentials(file).token for who, file in files.items()}
        site.tokens |= {"no token": "", "unknown": "gim_unknown", **made.tokens}
        for who in ("ada", "bob", "user named root", "root"):
            site.tokens[f"key of {who}"] = site.client(files[who]).create_api_key()
        site.client().revoke_token("leaver")
        site.jobs, site.array = made.jobs, made.array
        gateway = site.start("gateway", "--listen", "127.0.0.1:0").wait_for("the gateway is at")
        site.gateway = re.search(r"the gateway is at (\S+)", gateway.log.read_text())[1].rstrip("/")
        with (
            grpc.insecure_channel(site.address) as site.channel,
            HandAgent(files["node a"], "a", **_NODE) as agent,
        ):
            next(agent.replies)
            yield site


def _fill(world, made):
    def token_of(job):
        return job_token(cluster.secret, job, job.replicas[0].attempt_id)

    cluster = world.loop.cluster
    world.add_node("a", 1, **_NODE)
    for owner in _OWNERS:
        name = owner.name
        job = world.get(world.submit(caller=owner, job_token=True, keep=["out"]))
        made.jobs[name], made.tokens[f"job of {name}"] = job, token_of(job)
        for state, replicas in (("ready", 1), ("stopped", 0), ("spare", 0)):
            called = f"{name}-{state}"
            world.serve(called, caller=owner, port=True, replicas=replicas, serves=[called])
    made.array = world.submit(caller=_OWNERS[0], array=[0, 1], hold=True)
    ended = world.get(world.submit(caller=_OWNERS[0], job_token=True))
    made.tokens["ended job"] = token_of(ended)
    world.exit(ended.id)
    # No provider has this name, so the server can neither list nor end the machine.
    machine = Instance(instance_id="m", status=Instance.ALLOCATED, launch={"provider": "absent"})
    world.storage.commit([InstanceTable(cluster.id).put("m", machine)])
    made.tokens["launched machine"] = instance_token(cluster, "m")
