"""Scorers and filters from a distribution that is really installed."""

import pytest

from instance_manager import Filter, InvalidInput, Scorer, Server
from instance_manager.common.yaml_files.models import validated
from instance_manager.server.config.plugins import Plugins, with_installed
from instance_manager.server.config.schema import Config
from tests.support.agents import HandAgent
from tests.support.waiting import wait_until

MODULE = """
from instance_manager import Filter, Scorer

last = Scorer("last", 1, lambda candidates: [c.node.name == "b" for c in candidates])
big = Scorer("big", 1, lambda candidates: [90 * (c.node.name == "a") for c in candidates])
hiding = Scorer("placement", 1, len)
named = Filter("named", lambda c: "bad names stay out" if c.spec.name == "bad" else None)


class Even(Scorer):
    def __new__(cls):
        return super().__new__(cls, "even", 1, lambda candidates: [0.5] * len(candidates))
"""
ENTRY_POINTS = """
[gim.scorers]
last = site_rules:last
big = site_rules:big
even = site_rules:Even
locality = site_rules:last
hiding = site_rules:hiding
missing = no_such_module:scorer
exits = site_exit:scorer
wrong = site_rules:named
[gim.scale_down_scorers]
last = site_rules:last
[gim.filters]
named = site_rules:named
missing = no_such_module:filter
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    info = tmp_path / "packages/site_rules-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: site-rules\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (info.parent / "site_rules.py").write_text(MODULE)
    (info.parent / "site_exit.py").write_text("raise SystemExit(3)")
    monkeypatch.syspath_prepend(info.parent)
    return info.parent


def test_the_stock_server_uses_the_plug_ins_that_its_config_names(site, installed):
    config = site.folder / "gim.yaml"
    config.write_text(
        "scoring: {last: 500, big: 200, missing: 1, scale_down_last: 5}\nfilters: [named]\n"
    )
    site.forks, site.env["PYTHONPATH"] = False, str(installed)
    server = site.server("--config", config)
    site.forks, client = True, site.client()
    del site.env["PYTHONPATH"]
    agents = site.data / "agent.yaml"

    with HandAgent(agents, "a") as a, HandAgent(agents, "b") as b:
        next(a.replies), next(b.replies)
        refused, job = client.submit(["x"], gpus=1, name="bad"), client.submit(["x"], gpus=1)
        (replica,) = wait_until(lambda: client.show(job).replicas)

        assert replica.parts[0].node == "b"
        assert (replica.scores["last"], replica.scores["big"]) == (500, 0)
        assert "filter 'named': bad names stay out" in site.out("why", refused.id)
        dry_run = site.gim("submit", "--dry-run", "--name", "bad", "x")
        assert "bad names stay out" in dry_run.stdout + dry_run.stderr
        found = site.gim("check").stdout

    for problem in ("'big' failed", "'missing' cannot be loaded", "'locality' cannot be loaded"):
        assert problem in found
        server.wait_for(problem)


def test_only_the_scorers_with_a_maximum_are_loaded(installed):
    plugins = with_installed(Plugins(), {"scale_down_last": 5, "last": 0, "big": 2}, [])

    assert [scorer[:2] for scorer in plugins.scorers] == [("big", 2)]
    assert [scorer[:2] for scorer in plugins.scale_down_scorers] == [("last", 5)]
    assert [subject for subject, _ in plugins.broken] == ["scorer locality"]


def test_an_entry_may_name_a_subclass_that_takes_no_arguments(installed):
    (scorer,) = with_installed(Plugins(), {"even": 3}, []).scorers

    assert (scorer.name, scorer.maximum, scorer.score("ab")) == ("even", 3, [0.5, 0.5])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hiding", "name of a built-in"),
        ("missing", "no_such_module"),
        ("exits", "SystemExit"),
        ("wrong", "is not a Scorer"),
        ("big", "passes a scorer of that name too"),
    ],
)
def test_a_scorer_that_cannot_be_loaded_spoils_only_itself(installed, name, cause):
    plugins = with_installed(Plugins((Scorer("big", 7, len),)), {name: 1, "last": 2}, [])

    assert [scorer[:2] for scorer in plugins.scorers] == [("big", 7), ("last", 2)]
    assert cause in dict(plugins.broken)[f"scorer {name}"]


def test_a_filter_that_cannot_be_loaded_refuses_every_node(installed):
    plugins = with_installed(Plugins(), {}, ["missing"])

    assert "cannot be loaded" in plugins.filters[0].refuse(None)
    assert "no_such_module" in dict(plugins.broken)["filter missing"]


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"scoring": {"lats": 1}}, "did you mean 'last'"),
        ({"scoring": {"last": "-1"}}, "scoring.last: input should be greater"),
        ({"scoring": {"last": "nan"}}, "scoring.last"),
        ({"filters": ["nmaed"]}, "there is no filter 'nmaed'; use one of missing, named"),
    ],
)
def test_the_config_refuses_what_is_not_installed_or_not_a_maximum(installed, config, error):
    with pytest.raises(InvalidInput, match=error):
        validated(Config, config)


@pytest.mark.parametrize(
    "options",
    [{"filters": [Filter("a", len)] * 2}, {"scale_down_scorers": [Scorer("a", float("nan"), len)]}],
)
def test_a_server_does_not_start_with_a_fault_in_what_its_program_passes(tmp_path, options):
    with pytest.raises(InvalidInput, match="'a'"), Server(tmp_path, **options):
        pass
