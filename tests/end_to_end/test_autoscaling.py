"""An autoscaled service behind a real gateway, on machines that a pool launches."""

import re

from instance_manager import Instance, Workload
from instance_manager.common.credentials import load_credentials
from tests.end_to_end.test_gateway import get, serve, url_of
from tests.end_to_end.test_pools import POOL, agents, configure, statuses
from tests.support.waiting import wait_until


def test_a_model_goes_from_no_machine_to_an_answer_and_back(site):
    configure(site, f"pools: [{POOL}]")
    site.server("--config", "gim.yaml")
    client, token = site.client(), load_credentials(site.credentials).token
    policy = {"min": 0, "max": 2, "target": 4, "idle_after": "1s"}
    serve(site, "chat", gpus=1, replicas=0, autoscale=policy, serves=["small"], callers=["ann"])
    assert "no gateway is reporting; the count is held" in site.out("show", "chat")
    url = url_of(site.start("gateway", "--listen", "127.0.0.1:0"))
    assert (client.show("chat").state, client.instances()) == (Workload.IDLE, [])

    reply = get(f"{url}/services/chat/until{site.folder}/go", token)
    assert (reply.readline(), statuses(client)) == (b"first\n", [Instance.RUNNING])
    wait_until(lambda: client.show("chat").traffic.in_flight)
    facts = dict(re.findall(r"^([a-z ]+): +(.*)", site.out("show", "chat"), re.MULTILINE))
    assert facts["address"] == f"{url}/services/chat/"
    assert (facts["models"], facts["callers"]) == ("small", "ann, admins")
    assert facts["load"] == "1 in flight and 0 waiting"
    assert re.fullmatch(r"from 0 to 1, \w+ ago: a request is waiting", facts["last scaled"])

    (site.folder / "go").touch()
    reply.read()
    wait_until(lambda: statuses(client) == [Instance.TERMINATED])
    assert (client.show("chat").last_scaling.reason, agents(site)) == ("no request for 1s", [])
