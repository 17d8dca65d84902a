import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.agent.harness import AgentProcess, ScriptedServer
from tests.support.registry import Registry


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The fields of an assignment that runs busybox."""
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        name = registry.push(
            files={"/app/marker": "of the image\n"},
            Env=["PATH=/bin", 'OWN=a $b "c"', "SHARED=image", "NAMED=image", "dotted.name=1"],
            Entrypoint=["sh", "-c"],
            Cmd=["echo entered; cat marker"],
            WorkingDir="/app",
        )
        yield {"image": f"{name}@{registry.digest(name)}"}


@pytest.fixture(scope="module")
def machine():
    """An agent whose own files lie in `shared`, the one folder that it allows to be mounted."""
    top = Path(tempfile.mkdtemp())  # Unlike pytest's folders, every account can reach this one.
    (shared := top / "shared").mkdir()
    for folder in (top, shared):
        folder.chmod(0o777)
    # It is a wrapper, so that a test can break it.
    runtime, real = top / "apptainer", shutil.which("apptainer")
    runtime.write_text(f'#!/bin/sh\nexec {real} "$@"\n')
    runtime.chmod(0o755)
    server = ScriptedServer(shared)
    options = {"fake_gpus": "H100:2", "allowed_mounts": [str(shared)], "probe_seconds": 0.02}
    agent = AgentProcess(shared / "agent", server.credentials, apptainer=str(runtime), **options)
    try:
        agent.start()
        server.connected()
        yield SimpleNamespace(server=server, agent=agent, top=top, shared=shared, runtime=runtime)
    finally:
        agent.close()
        server.close()
        shutil.rmtree(top)


@pytest.fixture
def node(machine):
    """The server's side of that agent. Each test must leave nothing of its containers behind."""
    yield machine.server
    machine.server.assign()
    assert list(Path(machine.agent.variables["TMPDIR"]).glob("gim-container-*")) == []
    assert machine.agent.child("squashfuse_ll") is machine.agent.child("fuse-overlayfs") is None
    assert str(machine.top) not in Path("/proc/mounts").read_text()
    assert not any("Traceback" in line for line in machine.agent.error_lines)
