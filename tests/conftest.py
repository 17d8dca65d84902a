"""Fixtures for any test: a store on each back end, a simulated world, and real servers."""

import contextlib
import fcntl
import gc
import importlib.util
import itertools
import os
import signal
import uuid
from pathlib import Path
from urllib.parse import quote

import pytest

from gim_storage import open_storage
from instance_manager.cli.main import set_grpc_defaults
from tests.support.processes import Site
from tests.support.programs import require_programs, show_apptainer
from tests.support.redis import (
    DURABLE,
    RedisServer,
    have_redis_server,
    require_redis_server,
    use_fakeredis,
)
from tests.support.world import World

# These change the machine that they run on.
GUEST_TESTS = Path(__file__).parent / "isolation"
MOTO_TESTS = ("tests/providers/test_contract.py", "tests/providers/test_ec2")


def pytest_configure(config):
    # A shell's background jobs ignore SIGINT, and so would every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "ray: compares with Ray itself; skipped without it")
    config.addinivalue_line("markers", "programs(*names): skipped without these, except in CI")
    config.addinivalue_line("markers", "slow: runs only with `-m slow`, as in `make test-slow`")
    # Each process that imports NumPy would otherwise spend 0.2 s starting threads for BLAS.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # As in a server. At the default threshold, garbage collection takes a fifth of the tests' time.
    gc.set_threshold(20_000)
    # The forked commands and agents inherit these, and load gRPC before they could set them.
    set_grpc_defaults()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Workers take turns at a file, so one rewrites its asserts and the rest load the result."""
    if not isinstance(collector, pytest.Module):
        return (yield)
    with collector.path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """One worker takes all the files that use moto, as loading its EC2 takes two seconds."""
    from xdist.scheduler import LoadFileScheduling

    class MotoTogether(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return "moto" if nodeid.startswith(MOTO_TESTS) else super()._split_scope(nodeid)

    return MotoTogether(config, log) if config.option.dist == "loadfile" else None


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("ray") and importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray: pip install --group ray")
    if item.path.is_relative_to(GUEST_TESTS) and not os.environ.get("GIM_TEST_GUEST"):
        pytest.skip("tests/isolation needs a virtual machine: run `make test-isolation`")
    if item.get_closest_marker("slow") and "slow" not in item.config.option.markexpr:
        pytest.skip("a slow test: run `make test-slow`")
    programs = [name for marker in item.iter_markers("programs") for name in marker.args]
    show_apptainer("apptainer" in programs)
    require_programs(*programs)


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    """One real server for all the tests that only need a key prefix of their own."""
    require_redis_server()
    server = RedisServer(tmp_path_factory.mktemp("redis"), *DURABLE)
    yield server
    server.kill()


@pytest.fixture
def redis_url(shared_redis):
    """The URL of a new store on a real Redis. Add further options with `&`."""
    return f"{shared_redis.url}?prefix={uuid.uuid4().hex}"


@pytest.fixture
def start_redis(tmp_path):
    """Start a real server of the test's own, from lines of redis.conf."""
    require_redis_server()
    servers = []

    def start(*config, **options):
        servers.append(RedisServer(tmp_path / f"redis-{len(servers)}", *config, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(params=["memory", "sqlite", "redis"])
def new_storage(request, tmp_path, monkeypatch):
    """Open new stores, with URL options as keywords, on each back end in turn."""
    if request.param == "redis":
        real = have_redis_server()
        server = request.getfixturevalue("shared_redis").url if real else use_fakeredis(monkeypatch)
    numbers = itertools.count()
    opened = []

    def new(**options):
        if request.param == "redis":
            place, options["prefix"] = server, uuid.uuid4().hex
        elif request.param == "sqlite":
            place = f"sqlite://{quote(str(tmp_path))}/store-{next(numbers)}.db"
        else:
            place = "memory://"
        query = "&".join(f"{name}={value}" for name, value in options.items())
        opened.append(open_storage(f"{place}?{query}"))
        return opened[-1]

    yield new
    for store in opened:
        store.close()


@pytest.fixture
def storage(new_storage):
    """An empty store on each back end in turn."""
    return new_storage()


@pytest.fixture
def world():
    return World()


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(Site(tmp_path, forks=True)) as site:
        yield site


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """`gim up` with four fake H100s on the node `a`, for tests that leave nothing running."""
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"), forks=True)) as site:
        site.up()
        yield site
