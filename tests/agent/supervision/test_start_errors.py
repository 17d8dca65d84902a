"""A command that cannot start gets the true cause and the cure."""

import os

import pytest

from instance_manager.v1.workload_pb2 import Environment
from tests.agent.harness import job


def run_in(folder, node, *command):
    environment = Environment(working_dir=str(folder), variables={"PATH": f"{folder}/bin:/bin"})
    return node.run(job(os.urandom(4).hex(), list(command), environment=environment))


@pytest.mark.parametrize(
    ("content", "mode", "code", "cause"),
    [
        (b"#!/bin/sh\r\necho hi\r\n", 0o755, 127, "CRLF) line ends; convert it with dos2unix"),
        (b"#!/usr/bin/env sh\r\necho hi\r\n", 0o755, 127, "CRLF"),
        (b"#!/bin/sh -e\r\necho hi\r\n", 0o755, 127, "CRLF"),
        (b"#!/bin/sh\necho hi\n", 0o644, 126, "no execute permission; run `chmod +x`"),
        (b"#! /no/python -u\n", 0o755, 127, "interpreter '/no/python' is not on this node"),
        (b"#!/etc/passwd\n", 0o755, 126, "interpreter '/etc/passwd' cannot be run"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 0o755, 126, "byte order mark"),
        (b"echo hi\n", 0o755, 126, "add one such as #!/bin/sh"),
        (b"\xcf\xfa\xed\xfe\x0c\0\0\x01", 0o755, 126, "not a program for this kind of machine"),
    ],
)
def test_a_faulty_script_is_explained(node, tmp_path, content, mode, code, cause):
    (script := tmp_path / "bin/job.sh").parent.mkdir()
    script.write_bytes(content)
    script.chmod(mode)

    for name in ("./bin/job.sh", "job.sh"):
        ending = run_in(tmp_path, node, name).exit
        assert (ending.code, cause in ending.reason) == (code, True), ending.reason


@pytest.mark.parametrize(
    ("program", "advice"),
    [
        ("python train.py", "remove the quotes"),
        ("./job.sh --fast", "remove the quotes"),
        ("job.sh", "write ./job.sh"),
        ("SEED=1", "--env"),
        ("~/job.sh", "no shell expands"),
        ("source", "part of a shell"),
        ("./link", "a link to 'gone'"),
        ("./other.sh", "check that this node has that file"),
    ],
)
def test_a_mistaken_name_is_explained(node, tmp_path, program, advice):
    (tmp_path / "job.sh").touch(0o755)
    (tmp_path / "link").symlink_to("gone")

    ending = run_in(tmp_path, node, program).exit

    assert (ending.code, advice in ending.reason) == (127, True), ending.reason


def test_a_script_that_works_in_spite_of_its_line_ends_still_runs(node, tmp_path):
    (script := tmp_path / "job.sh").write_bytes(b"#!/usr/bin/env -S sh\r\necho hi #\r\n")
    script.chmod(0o755)

    assert run_in(tmp_path, node, "./job.sh").log_tail == b"hi\n"


@pytest.mark.parametrize("mode", [0o644, 0o755])
def test_a_file_that_cannot_run_gives_way_to_one_later_on_the_path(node, tmp_path, mode):
    (script := tmp_path / "bin/false").parent.mkdir()
    script.write_bytes(b"#!/no/python\n")
    script.chmod(mode)

    ending = run_in(tmp_path, node, "false").exit

    assert (ending.code, ending.reason) == (1, "")
