import sys

import pytest

from instance_manager.common.errors import InvalidInput
from instance_manager.providers.registry import make_provider
from tests.providers.samples import EC2, TOKEN, launch_of

PROGRAMS = {"launch": ["a"], "list": ["b"], "terminate": ["c"]}


def test_an_unknown_provider_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(InvalidInput, match=r"'aws'; use one of command, ec2, local"):
        make_provider("aws", {}, "ours", tmp_path)


def test_without_boto3_ec2_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.delitem(sys.modules, "instance_manager.providers.ec2", raising=False)
    with pytest.raises(InvalidInput, match=r"again with its extra \[ec2\]"):
        make_provider("ec2", EC2, "ours", tmp_path)


@pytest.mark.parametrize(
    ("target", "words"), [("absent:Rack", "cannot be loaded"), ("json:loads", "not a subclass")]
)
def test_a_broken_plug_in_is_refused_and_the_others_still_load(install, tmp_path, target, words):
    install(f"rack = {target}")
    with pytest.raises(InvalidInput, match=words):
        make_provider("rack", {}, "ours", tmp_path)
    assert make_provider("local", {}, "ours", tmp_path).machines() == []


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("local", {"agent_flags": "--allow-users"}, "agent_flags: expected a list"),
        ("command", {"launch": ["a"], "list": ["b"]}, "terminate: is missing"),
        ("command", PROGRAMS | {"list": "ls -l"}, "list: expected a list"),
        ("command", PROGRAMS | {"list": []}, "list: .*at least 1"),
        ("command", PROGRAMS | {"list": ["a\0"]}, "list.0: holds a NUL"),
        ("command", PROGRAMS | {"timeout": "30"}, "timeout: .*with a unit"),
        ("command", PROGRAMS | {"timeout": "0"}, "timeout: .*greater than 0"),
        ("ec2", EC2 | {"region": "us-east-1a"}, "region: .*such as us-east-1"),
        ("ec2", EC2 | {"spot": "maybe"}, "spot: "),
        ("ec2", EC2 | {"tags": {"gim:cluster": "theirs"}}, "tags: .*reserved"),
        ("ec2", EC2 | {"setup": "#" * 20_000}, "setup: is over 10 KiB"),
        ("ec2", EC2 | {"aws_secret_access_key": "x"}, "unknown key"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(tmp_path, name, settings, words):
    with pytest.raises(InvalidInput, match=words):
        make_provider(name, settings, "ours", tmp_path)


def test_printing_a_launch_shows_no_token():
    assert TOKEN not in repr(launch_of("i-1"))
