"""gim's own units, names and files."""

import contextlib
import math
from pathlib import Path

from gim_storage import StorageError
from gim_storage._redis.settings import parse_settings
from instance_manager.cli.streams.forward import parse_ports
from instance_manager.cli.times import parse_past_time
from instance_manager.client.request.reading import submission_for, submissions_in
from instance_manager.common import units
from instance_manager.common.amounts import parse_resources
from instance_manager.common.channels import split_address
from instance_manager.common.credentials import load_credentials
from instance_manager.common.errors import InvalidInput
from instance_manager.common.fake_gpus import fake_gpus
from instance_manager.common.images.reference import parse_image
from instance_manager.common.workloads.signals import number_here, parse_signal, parse_warn_signal
from instance_manager.server.config.given import Given
from instance_manager.server.config.schema import checked_config, read_config
from instance_manager.simulation.trace import read_stays
from tools.fuzz_parsers.engine import Parser, as_bytes

_PASSWORD = "open-sesame"
_FLAGS = (
    *("gpus A100|H100:2", "gpus 0.5", "cpus 1.5", "array 0-9:2,15%4", "keep out/a", "nodes 2"),
    *("mount /data:/in:ro", "resources fpga=2,rdma=1", "labels a=b", "after 1,2_3", "start +2h"),
    *("command python -c 'print(1)' ~/a", "readiness /health", "priority -3", "output ~/%j.out"),
    *("working_dir ~/a", "upload ~/code", "memory 2G", "time 1h", "node a,b", "hold yes"),
)
_WORKLOAD = """kind: service
name: &name chat
command: [sh, -c, "serve $PORT"]
serves: [*name]
env: {A: b}
resources: {fpga: 1}
autoscale: {min: 0, max: 8, target: 4, idle_after: 10m}
---
- <<: {gpus: 1, upload: code}
  command: train --fast
  labels: [a=b]
"""
_CONFIG = """advertise: [head:7171]
files: {keep_unused: 1h}
lost_after: 10m
limits: {machines: 4, cost_per_hour: 9.5}
pools:
  - {name: burst, provider: local, max_machines: 2, gpus: "H100:8", idle_timeout: 5m}
"""
_TRACE = """name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time
a,"1,000",1.5e3,1,500,T4|A10,0,10.00
"""


def _check_size(_, size):
    assert size >= 0
    if size < 2**49:
        again = units.parse_size(units.format_size(size))
        assert math.isclose(again, size, rel_tol=0.006, abs_tol=0.006 * units.MIB)


def _check_duration(_, seconds):
    assert 0 <= seconds < math.inf
    if seconds < 10**15:  # Only its two largest units are shown.
        again = units.parse_duration(units.format_duration(seconds))
        assert math.isclose(again, seconds, rel_tol=1 / 24, abs_tol=0.5)


def _check_time(_, at):
    assert 0 < at < math.inf


def _check_signal(_, warning):
    assert parse_signal(number_here(warning.signal.name)).name == warning.signal.name


def _check_image(_, image):
    assert parse_image(str(image)) == image
    assert ".." not in image.repository.split("/") and str(image).isascii()


def _small_value(text):
    kind, _, value = text.partition(" ")
    parsers = {"port": parse_ports, "address": split_address, "count": units.parse_milli}
    parsers |= {"resources": parse_resources, "gpus": lambda spec: fake_gpus(spec, "node")}
    return parsers.get(kind, parse_ports)(value)


def _store_url(text):
    try:
        return parse_settings(text)
    except StorageError as error:
        is_only_in_login = f":{_PASSWORD}@" in text and text.count(_PASSWORD) == 1
        assert not (is_only_in_login and _PASSWORD in str(error))
        raise


def _flag(text):
    key, _, value = text.partition(" ")
    return submission_for(["true"], {key: value, "inherit_env": False})


def _check_submission(_, submission):
    assert type(submission).FromString(submission.SerializeToString()) == submission
    for path in submission.spec.keep:
        assert not path.startswith("/") and ".." not in path.split("/")


def in_file(read, name):
    def parse(text):
        Path(name).write_bytes(as_bytes(text))
        return read(Path(name))

    return parse


def _any_time(text):
    with contextlib.suppress(InvalidInput):
        units.parse_moment(text)
    return parse_past_time(text)


PARSERS = {
    "size": Parser(units.parse_size, ("512M", "1.5 GiB", ".5tb", "100b", "0"), _check_size),
    "duration": Parser(
        units.parse_duration, ("90s", "1h 30.5 mins", "1-12:00:00", "2days"), _check_duration
    ),
    "time": Parser(
        _any_time,
        ("now + 2h", "2030-01-31T09:00+01:00", "2030-01-31", "7 days ago", "now-1h", "today"),
        _check_time,
    ),
    "signal": Parser(parse_warn_signal, ("tasks:SIGUSR1@90s", "RTMIN+3@1m", "10@0"), _check_signal),
    "image": Parser(
        parse_image,
        ("python:3.12", "docker://[::1]:5000/a_b/c--d", f"a.example/b:t@sha256:{'0f' * 32}"),
        _check_image,
    ),
    "small-values": Parser(
        _small_value,
        ("port 90:88", "address [::1]:7171", "count 1.5", "resources a=2,b=1", "gpus A 8GB:1,T4:2"),
    ),
    "store-url": Parser(
        _store_url,
        (
            f"redis://me:{_PASSWORD}@[::1]:6379/2?timeout=5&wait_replicas=1",
            f"rediss+sentinel://:{_PASSWORD}@a:1,b/main/0",
            "unix:///a%20b?db=1",
        ),
        errors=(StorageError,),
    ),
    "flag": Parser(_flag, _FLAGS, _check_submission),
    # PyYAML needs seconds for a longer file, though its time grows only with the length.
    "workload-yaml": Parser(in_file(submissions_in, "a.yaml"), (_WORKLOAD,), longest=2**14),
    "workload-json": Parser(
        in_file(submissions_in, "a.json"),
        ('[{"command": ["a", 1], "env": {"A": "\\u00e9"}, "gpus": 0.5, "labels": {"a": "b"}}]',),
    ),
    "config": Parser(
        in_file(lambda path: checked_config(read_config(path), path, Given()), "gim.yaml"),
        (_CONFIG,),
        longest=2**14,
    ),
    "credentials": Parser(
        in_file(load_credentials, "a.yaml"),
        ("addresses: ['a:1']\ntoken: gim_a\nca: 2030-01-01\n",),
        longest=2**14,
    ),
    "trace": Parser(in_file(read_stays, "a.csv"), (_TRACE,)),
}
