"""The processes under test: Redis with a replica and Sentinels, two servers, and the agents."""

import json
from contextlib import closing, suppress

import redis

from tests.support.processes import Site, health
from tests.support.redis import DURABLE, RedisServer, free_port
from tests.support.waiting import wait_until
from tools.fault_run.files import KEEP_UNUSED_SECONDS, Files
from tools.fault_run.relay import Relay

AGENTS, GPUS_EACH, SENTINELS = 4, 8, 3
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
    """A server or an agent, which can be started again."""

    def __init__(self, site, ready, *arguments):
        self._site, self._ready, self._arguments = site, ready, arguments
        self.start()

    def start(self):
        self.process = self._site.start(*self._arguments)

    def wait(self):
        self.process.wait_for(self._ready)


class Server(Member):
    def __init__(self, site, data, port, relay, *flags):
        self.address, self.relay = f"127.0.0.1:{port}", relay
        super().__init__(
            site, "listening", "server", "--data-dir", data, "--listen", self.address, *flags
        )


class Rig:
    """Agents and clients reach each server through a relay. `stack` takes it all down."""

    def __init__(self, folder, stack, wait_replicas, file_store):
        self.site = site = stack.enter_context(closing(Site(folder)))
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
        self.agents = [self._agent(f"node-{n}") for n in range(AGENTS)]
        for agent in self.agents:
            agent.wait()

    def _agent(self, name):
        site = self.site
        own = ["--data-dir", site.folder / name, "--name", name, "--fake-gpus", f"H100:{GPUS_EACH}"]
        joining = ["--credentials", site.data / "agent.yaml", "--cpus", 64, "--memory", "512G"]
        return Member(site, "is ready", "agent", *own, *joining)

    def retry_starts(self):
        """A server that starts while Redis is down says so and exits. systemd would try again."""
        for server in self.servers:
            if server.process.poll() == 1:
                said = server.process.log.read_text()
                if "listening" not in said and "gim: Redis" in said:
                    server.start()

    def leader(self):
        def find():
            self.retry_starts()
            return next((server for server in self.servers if health(server.address)), None)

        return wait_until(find, _PATIENCE_SECONDS, 0.1)
