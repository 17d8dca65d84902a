import asyncio
import contextlib
import hashlib
import sys

import pytest

from gim_storage import open_storage
from instance_manager import AsyncClient, PermissionDenied, Unauthenticated
from instance_manager.common.credentials import load_credentials
from instance_manager.state.tables import GATEWAYS
from instance_manager.v1.gateway_service_pb2 import GatewayReport
from tests.support.waiting import PATIENCE

LISTEN = [
    sys.executable,
    "-Sc",
    "import os, socket\n"
    "s = socket.create_server(('', int(os.environ['PORT'])))\n"
    "while True: s.accept()[0].close()",
]


class Table:
    """What a gateway knows."""

    def __init__(self):
        self.routes, self.callers, self.updates = {}, {}, []

    def apply(self, update):
        self.updates.append(update)
        if update.whole:
            self.routes, self.callers = {}, {}
        self.routes |= {route.id: route for route in update.routes}
        self.callers |= {caller.token_hash: caller for caller in update.callers}
        for key in update.removed_routes:
            del self.routes[key]
        for key in update.removed_callers:
            del self.callers[key]

    def caller(self, secret):
        return self.callers.get(hashlib.sha256(secret.encode()).hexdigest())


async def until(condition):
    async with asyncio.timeout(30 * PATIENCE):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


@contextlib.asynccontextmanager
async def linked(credentials, measure=GatewayReport, url=""):
    table = Table()
    async with (
        AsyncClient(credentials) as client,
        client.gateway_link(table.apply, measure, url=url) as link,
    ):
        yield table, link


def test_a_gateway_follows_a_service_from_its_start_to_its_end(shared_site):
    client = shared_site.client()

    async def main():
        async with linked(shared_site.data / "gateway.yaml") as (table, link):
            await until(lambda: link.connected)
            options = {"kind": "service", "readiness": "tcp", "serves": ["m"], "callers": ["bob"]}
            service = client.submit(LISTEN, name="chat", **options)
            await until(lambda: service.id in table.routes and table.routes[service.id].endpoints)

            route, stored = table.routes[service.id], client.show(service)
            assert (route.name, route.owner, route.public) == ("chat", stored.owner, False)
            assert (route.models, route.callers) == (["m"], ["bob"])
            assert [(each.attempt_id, each.address) for each in route.endpoints] == [
                (stored.replicas[0].attempt_id, stored.endpoints[0])
            ]
            client.cancel(service)
            await until(lambda: service.id not in table.routes)
            assert [update.whole for update in table.updates].count(True) == 1

    asyncio.run(main())


def test_a_gateway_learns_of_new_and_revoked_callers(shared_site):
    viewer, admin = shared_site.token("vi", "viewer"), shared_site.credentials

    async def main():
        async with linked(admin) as (table, _):
            secret = load_credentials(shared_site.token("bob")).token
            bob = await until(lambda: table.caller(secret))
            assert (bob.name, bob.admin) == ("bob", False)
            assert table.caller(load_credentials(admin).token).admin
            for file in (viewer, *(shared_site.data / f"{n}.yaml" for n in ("agent", "gateway"))):
                assert not table.caller(load_credentials(file).token)
            shared_site.client().revoke_token("bob")
            await until(lambda: not table.caller(secret))

    asyncio.run(main())


@pytest.mark.parametrize("role", ["user", "viewer", "agent", "api_key"])
def test_other_roles_get_no_routes(shared_site, role):
    async def main():
        async with linked(shared_site.token("eve", role)) as (table, link):
            with pytest.raises(PermissionDenied, match="role is admin or gateway"):
                await link.failure()
            assert not table.updates

    asyncio.run(main())


def test_revoking_a_gateways_token_ends_its_link(shared_site):
    async def main():
        async with linked(shared_site.token("edge", "gateway")) as (_, link):
            await until(lambda: link.connected)
            shared_site.client().revoke_token("edge")
            with pytest.raises(Unauthenticated):
                await link.failure()
            assert not link.connected

    asyncio.run(main())


def test_an_api_key_reaches_gateways_and_is_no_admin(shared_site):
    secret = shared_site.out("key", "create").strip()
    key_id = hashlib.sha256(secret.encode()).hexdigest()[:12]

    async def main():
        async with linked(shared_site.credentials) as (table, _):
            key = await until(lambda: table.caller(secret))
            assert (key.admin, key.of_admin) == (False, True)
            assert key_id in shared_site.out("key", "list")
            shared_site.out("key", "revoke", key_id)
            await until(lambda: not table.caller(secret))

    asyncio.run(main())


def test_a_fault_in_measuring_ends_the_link_with_that_error(shared_site):
    async def main():
        async with linked(shared_site.credentials, lambda: 1 / 0) as (_, link):
            with pytest.raises(ZeroDivisionError):
                await link.failure()

    asyncio.run(main())


def test_a_link_outlasts_its_server_and_is_stored_until_it_leaves(site):
    server = site.server()

    def stored_urls():
        with open_storage(f"sqlite://{site.data}/store.db") as storage:
            entries = storage.get_all(GATEWAYS.name)[0].values()
        return [GATEWAYS.decode(*entry).value.url for entry in entries]

    async def main():
        async with linked(site.data / "gateway.yaml", url="http://edge") as (table, link):
            await until(lambda: link.connected)
            server.crash()
            await until(lambda: not link.connected)
            assert stored_urls() == ["http://edge"]
            site.server()
            await until(lambda: link.connected)
            assert [update.whole for update in table.updates] == [True, True]
        await until(lambda: not stored_urls())

    asyncio.run(main())
