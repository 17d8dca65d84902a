import os
import re
import subprocess
import sys

import pytest

from instance_manager.client.options import WorkloadOptions, WorkloadOverrides
from instance_manager.client.request.fields import WorkloadRequest

# Each line that must fail ends with the code of mypy's error.
SAMPLE = """
from collections.abc import Iterator
from typing import assert_type
from instance_manager.client.async_client import AsyncClient
from instance_manager.client.client import Client

def plain(client: Client) -> None:
    client.submit(["a"], gpus="H100:2", time=60, after=[1, "b"], name=None, idempotency_key="k")
    client.apply("file", command=["a"], gpus=0.5)
    assert_type(client.cancel_all(user="a"), list[str])
    assert_type(client.logs(workload=1), Iterator[bytes])
    client.submit(["a"], gpsu=2)  # call-arg
    client.submit(["a"], retries="twice")  # arg-type
    client.run(["a"], gpsu=2)  # call-arg
    client.dry_run(["a"], gpsu=2)  # call-arg
    client.apply("file", gpsu=2)  # call-arg
    client.lease(gpsu=2)  # call-arg

async def awaited(client: AsyncClient) -> None:
    assert_type(await client.cancel_all(), list[str])
    assert_type(await anext(client.logs(1)), bytes)
    await client.submit(["a"], gpsu=2)  # call-arg
    client.lease(gpsu=2)  # call-arg
"""
# Following the other imports would take ten times as long.
CONFIG = """
[mypy]
follow_imports = skip
follow_imports_for_stubs = True
no_site_packages = True
ignore_missing_imports = True
[mypy-instance_manager.client.calls.*,instance_manager.client.client,\
instance_manager.client.async_client,instance_manager.client.options,\
instance_manager.client.stream,builtins,typing,typing_extensions,_typeshed,abc,types,\
collections.*,_collections_abc,contextlib]
follow_imports = silent
"""


def test_the_typed_keywords_are_the_keys_of_a_workload_file():
    assert WorkloadOverrides.__annotations__.keys() == set(WorkloadRequest._fields)
    assert WorkloadOptions.__annotations__.keys() == set(WorkloadRequest._fields) - {"command"}


def test_mypy_catches_a_wrong_keyword(tmp_path, pytestconfig):
    pytest.importorskip("mypy")
    (tmp_path / "sample.py").write_text(SAMPLE)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "sample.py"]
    env = {**os.environ, "MYPYPATH": str(pytestconfig.rootpath)}

    said = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    lines = enumerate(SAMPLE.splitlines(), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert re.findall(r":(\d+): error: .*\[(.*)\]", said.stdout) == expected, said
