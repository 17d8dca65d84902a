import json

import pytest

from instance_manager import Instance, Workload
from tests.support.processes import assert_one_line_error, processes_in, until_exists
from tests.support.waiting import wait_until

POOL = '{name: burst, provider: local, gpus: "H100:2", max_machines: 4, idle_timeout: 1s}'


def configure(site, text):
    (site.folder / "gim.yaml").write_text(text)


def agents(site):
    return processes_in(site.data / "machines", "agent")


def statuses(client):
    return sorted(instance.status for instance in client.instances())


def test_killing_the_server_during_a_scale_up_and_a_scale_down_leaks_and_doubles_nothing(site):
    configure(site, f"pools: [{POOL}]")
    server, client = site.server("--config", "gim.yaml"), site.client()
    job = client.submit(until_exists(site.folder / "go"), gpus=2, nodes=2)

    wait_until(lambda: agents(site))
    server.crash()
    server = site.server("--config", "gim.yaml")
    client.wait(job, until="running")
    assert (statuses(client), len(agents(site))) == ([Instance.RUNNING] * 2, 2)
    (row,) = json.loads(site.out("pools", "--json"))
    assert (row["name"], row["running"]) == ("burst", 2)

    (site.folder / "go").touch()
    assert client.wait(job).state == Workload.SUCCEEDED
    wait_until(lambda: statuses(client) != [Instance.RUNNING] * 2)
    server.crash()
    site.server("--config", "gim.yaml")
    client = site.client()
    wait_until(lambda: statuses(client) == [Instance.TERMINATED] * 2)
    assert (agents(site), client.nodes()) == ([], [])
    assert "idle for 1s" in site.out("instances", client.instances()[0].instance_id)


def test_edits_of_the_config_apply_without_a_restart_and_bad_ones_do_not(site):
    refuses = """{name: burst, provider: command, max_machines: 1, settings: {
        list: [echo, '{"machines": []}'], terminate: ["true"],
        launch: [echo, '{"error": "no_capacity", "message": "sold out"}']}}"""
    configure(site, f"pools: [{refuses}]")
    server, client = site.server("--config", "gim.yaml"), site.client()
    job = client.submit(["true"], pool="burst")
    wait_until(lambda: "sold out" in client.show(job).reason)
    assert "sold out" in site.out("why", job.id)
    assert "sold out" in site.out("pools")

    for bad, cause in (
        (f"pools: [{POOL.replace('max_', 'most_')}]", "most_machines"),
        (f"pools: [{POOL[:-1]}" + r', labels: {a: "\ud800"}}]', "surrogate"),
        ("", "empty"),
    ):
        configure(site, bad)
        server.wait_for(cause)
        assert (cause in site.gim("pools").stderr, client.pools().pools[0].provider) == (
            True,
            "command",
        )

    configure(site, f"pools: [{POOL}]")
    assert client.wait(job).state == Workload.SUCCEEDED

    configure(site, "pools: []")
    assert_one_line_error(site.gim("submit", "--pool", "burst", "true"), "no pool 'burst'")
    wait_until(lambda: not agents(site))


def test_the_shared_agent_token_cannot_speak_for_a_launched_machine(site):
    configure(site, f"pools: [{POOL}]")
    site.server("--config", "gim.yaml")
    client = site.client()
    client.request_capacity("burst", 1)
    name = wait_until(client.nodes)[0].node.name
    (words,) = (agent.cmdline() for agent in agents(site))
    own = words[words.index("--credentials") + 1]

    for credentials, claimed in ((site.data / "agent.yaml", name), (own, "another")):
        joining = ["--credentials", credentials, "--name", claimed, "--fake-gpus", "none"]
        assert_one_line_error(site.gim("agent", "--data-dir", "x", *joining), "launched machine")


@pytest.mark.parametrize(
    ("pool", "words"),
    [
        ("{name: a, provider: local}", ["max_machines"]),
        ("{name: a, provider: lcoal, max_machines: 1}", ["lcoal", "local"]),
        ("{name: a, max_machines: 1}", ["needs a `provider`"]),
        ("{name: a, provider: local, max_machines: 1, gpus: 8}", ["MODEL:COUNT"]),
        (r'{name: a, provider: local, max_machines: 1, labels: {a: "\ud800"}}', ["surrogate"]),
    ],
)
def test_a_faulty_pool_is_named_at_start(site, pool, words):
    configure(site, f"pools: [{pool}]")

    done = site.gim("server", "--data-dir", site.data, "--config", "gim.yaml")

    assert_one_line_error(done, "gim.yaml", *words)


def test_a_server_without_its_config_refuses_to_start_rather_than_terminate_machines(site):
    configure(site, f"pools: [{POOL.replace('max_machines', 'min_machines: 1, max_machines')}]")
    server, client = site.server("--config", "gim.yaml"), site.client()
    wait_until(client.instances)
    server.crash()

    refused = site.gim("server", "--data-dir", site.data, "--listen", site.address)

    assert_one_line_error(refused, "pool burst", "--config")
