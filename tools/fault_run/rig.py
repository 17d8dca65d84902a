"""The processes under test: Redis with a replica and Sentinels, two servers, the agents, a
gateway and an image registry."""

import json
import shutil
import threading
from contextlib import closing, suppress

import redis

from tests.support.processes import Site, health
from tests.support.redis import DURABLE, RedisServer, free_port
from tests.support.registry import Registry
from tests.support.waiting import wait_until
from tools.fault_run.files import KEEP_UNUSED_SECONDS, Files
from tools.fault_run.relay import Relay
from tools.serving import harness

AGENTS, GPUS_EACH, SENTINELS = 4, 8, 3
CONTAINER_PROGRAMS = ("apptainer", "docker-registry", "busybox")
_PATIENCE_SECONDS = 90


class Store:
    def __init__(self, folder, stack):
        def start(name, *config, **options):
            server = RedisServer(folder / name, *config, **options)
            stack.callback(server.kill)
            return server

        first = start("redis-0", *DURABLE)
        self.pair = first, start("redis-1", *DURABLE, f"replicaof 127.0.0.1 {first.port}")
        watching = (
            f"sentinel monitor main 127.0.0.1 {first.port} 2",
            "sentinel down-after-milliseconds main 2000",
            "sentinel failover-timeout main 4000",
        )
        self.sentinels = [
            start(f"sentinel-{n}", *watching, sentinel=True) for n in range(SENTINELS)
        ]
        self.url = (
            f"redis+sentinel://{','.join(f'127.0.0.1:{s.port}' for s in self.sentinels)}/main"
        )
        self.settle()

    def settle(self):
        """Wait until the Sentinels agree, and the replica follows the primary that they name."""
        self.primary, self.replica, self.epoch = wait_until(self._roles, _PATIENCE_SECONDS, 0.1)

    def _roles(self):
        with suppress(redis.RedisError):
            views = [sentinel.client.sentinel_master("main") for sentinel in self.sentinels]
            primary, replica = sorted(self.pair, key=lambda one: one.port != views[0]["port"])
            is_agreed = all(
                (view["port"], view["flags"]) == (primary.port, "master")
                and (view["num-slaves"], view["num-other-sentinels"]) == (1, SENTINELS - 1)
                for view in views
            )
            if is_agreed and replica.client.info("replication").get("master_link_status") == "up":
                return primary, replica, max(view["config-epoch"] for view in views)
        return None


class Member:
    """A server, an agent or the gateway, which can be started again."""

    def __init__(self, site, ready, *arguments):
        self._site, self._ready, self._arguments = site, ready, arguments
        self.start()

    def start(self):
        self.process = self._site.start(*self._arguments)

    def has_started(self):
        """Or has failed to."""
        return self._ready in self.process.log.read_text() or self.process.poll() is not None

    def wait(self):
        wait_until(self.has_started, _PATIENCE_SECONDS)
        self.process.wait_for(self._ready)


class Server(Member):
    def __init__(self, site, data, port, relay, *flags):
        self.address, self.relay = f"127.0.0.1:{port}", relay
        super().__init__(
            site, "listening", "server", "--data-dir", data, "--listen", self.address, *flags
        )


class Gateway(Member):
    def __init__(self, site):
        self.address = harness.free_address()
        super().__init__(site, "the gateway is at", "gateway", "--listen", self.address)

    def is_serving(self):
        with suppress(OSError):
            return harness.get(self.address, "/healthz")[0] == 200
        return False


class Rig:
    """Agents and clients reach each server through a relay. `stack` takes it all down."""

    def __init__(self, folder, stack, wait_replicas, file_store):
        self.site = site = stack.enter_context(closing(Site(folder)))
        self._retrying = threading.Lock()
        self.store = Store(folder, stack)
        ports = [free_port(), free_port()]
        relays = [stack.enter_context(Relay(port)) for port in ports]
        files = {"store": file_store, "keep_unused": f"{KEEP_UNUSED_SECONDS}s"}
        (config := folder / "gim.yaml").write_text(
            json.dumps({"advertise": [relay.address for relay in relays], "files": files})
        )
        flags = ["--store", f"{self.store.url}?wait_replicas={wait_replicas}", "--config", config]
        self.servers = [
            Server(site, data, port, relay, *flags)
            for data, port, relay in zip((site.data, folder / "other"), ports, relays, strict=True)
        ]
        for server in self.servers:
            server.wait()
        self.files = Files(self.store.url, file_store)
        self.images = []
        if all(map(shutil.which, CONTAINER_PROGRAMS)):
            registry = stack.enter_context(Registry(folder / "registry"))
            self.images = [registry.push(f"busybox:{tag}", {"in-the-image": tag}) for tag in "ab"]
        # What a killed process leaves there goes with the folder. Trial containers run as `nobody`.
        folder.chmod(0o711)
        (temporary := folder / "tmp").mkdir()
        temporary.chmod(0o1777)
        site.env["TMPDIR"] = str(temporary)
        self.slurm_commands = folder / "bin"
        site.out("slurm", "install", self.slurm_commands)
        self.agents = [self._agent(f"node-{n}") for n in range(AGENTS)]
        self.gateway = Gateway(site)
        # The spans of time in which the gateway or a replica was being killed.
        self.outages = []
        for member in (*self.agents, self.gateway):
            member.wait()

    def _agent(self, name):
        site = self.site
        own = ["--data-dir", site.folder / name, "--name", name, "--fake-gpus", f"H100:{GPUS_EACH}"]
        joining = ["--credentials", site.data / "agent.yaml", "--cpus", 64, "--memory", "512G"]
        return Member(site, "is ready", "agent", *own, *joining, "--address", "127.0.0.1")

    def retry_starts(self):
        """A server that starts while Redis is down says so and exits. systemd would try again."""
        with self._retrying:
            for server in self.servers:
                if server.process.poll() == 1:
                    said = server.process.log.read_text()
                    if "listening" not in said and "gim: Redis" in said:
                        server.start()

    def have_started(self, members):
        self.retry_starts()
        return all(member.has_started() for member in members)

    def leader(self):
        def find():
            self.retry_starts()
            return next((server for server in self.servers if health(server.address)), None)

        return wait_until(find, _PATIENCE_SECONDS, 0.1)
