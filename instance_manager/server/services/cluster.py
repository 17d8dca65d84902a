"""ClusterService: tokens, events, and the check of the promises."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Final

from instance_manager.common.capabilities import server_capabilities
from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import NotFound, WrongState
from instance_manager.controller.audit import findings, set_aside_findings
from instance_manager.controller.commands import api_keys, tokens
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.lookup import find_id
from instance_manager.controller.loop import ControlLoop
from instance_manager.controller.provisioner import Provisioner
from instance_manager.server.agents.sessions import Sessions
from instance_manager.server.lanes import in_lane
from instance_manager.server.queries.titles import add_titles
from instance_manager.server.transport.pagination import DEFAULT_LIMIT, MAX_PAGE_SIZE
from instance_manager.state.events import latest_events
from instance_manager.state.limits.names import is_workload_id
from instance_manager.state.snapshot import claims_on
from instance_manager.v1 import cluster_service_pb2 as api
from instance_manager.v1.cluster_pb2 import Event, Token

# The store, the agents and the providers are never quite in step, so a finding counts only if it
# is there at each of these looks. Each number is the pause before one.
_LOOKS: Final = (0, 1, 2)


class ClusterService:
    """Answers the calls about the cluster itself: tokens, events, capabilities and `gim check`."""

    def __init__(
        self,
        loop: ControlLoop,
        provisioner: Provisioner,
        sessions: Sessions,
        contact: Callable[[], Credentials],
        file_findings: Callable[[], list[api.Finding]],
    ) -> None:
        self._loop, self._cluster, self._provisioner = loop, loop.cluster, provisioner
        self._sessions, self._contact, self._file_findings = sessions, contact, file_findings

    async def GetCapabilities(
        self, request: api.GetCapabilitiesRequest, caller: Caller
    ) -> api.GetCapabilitiesReply:
        return api.GetCapabilitiesReply(capabilities=server_capabilities(), caller=caller.name)

    async def CreateToken(
        self, request: api.CreateTokenRequest, caller: Caller
    ) -> api.CreateTokenReply:
        token = tokens.checked_token(request.name, request.role)
        if token.role == Token.API_KEY:
            token, secret = await in_lane(api_keys.create, self._cluster, token.name, caller)
        else:
            secret = await in_lane(tokens.create_token, self._cluster, token, caller.name)
        ours = self._contact()
        return api.CreateTokenReply(
            token=token, secret=secret, addresses=ours.addresses, ca=ours.ca
        )

    async def ListTokens(self, request: api.ListTokensRequest, _: Caller) -> api.ListTokensReply:
        snapshot = await in_lane(self._cluster.snapshots.get)
        return api.ListTokensReply(tokens=tokens.listed_tokens(snapshot).values())

    async def RevokeToken(
        self, request: api.RevokeTokenRequest, caller: Caller
    ) -> api.RevokeTokenReply:
        revoked = await in_lane(tokens.revoke, self._cluster, request.token, caller)
        return api.RevokeTokenReply(tokens=revoked)

    async def CreateApiKey(
        self, request: api.CreateApiKeyRequest, caller: Caller
    ) -> api.CreateTokenReply:
        key, secret = await in_lane(api_keys.create, self._cluster, request.name, caller)
        return api.CreateTokenReply(token=key, secret=secret)

    async def ListApiKeys(
        self, request: api.ListTokensRequest, caller: Caller
    ) -> api.ListTokensReply:
        keys = await in_lane(lambda: api_keys.listed(self._cluster.snapshots.get(), caller))
        return api.ListTokensReply(tokens=keys.values())

    async def RevokeApiKey(
        self, request: api.RevokeApiKeyRequest, caller: Caller
    ) -> api.RevokeTokenReply:
        revoked = await in_lane(api_keys.revoke, self._cluster, request.key_id, caller)
        return api.RevokeTokenReply(tokens=revoked)

    async def ListEvents(
        self, request: api.ListEventsRequest, caller: Caller
    ) -> api.ListEventsReply:
        # What is done to an array is done to its members.
        is_member = is_workload_id(request.name)
        names = {request.name, request.name.partition("_")[0]} if is_member else {request.name}

        def is_wanted(event: Event) -> bool:
            return (
                (event.name in names or request.name in ("", event.name.partition("_")[0]))
                and request.actor in ("", event.actor)
                and request.kind in ("", event.kind)
            )

        def read() -> api.ListEventsReply:
            with contextlib.suppress(NotFound, WrongState):  # It may be a workload's name.
                snapshot = self._cluster.snapshots.get()
                names.add(find_id(self._cluster.storage, snapshot, request.name, caller))
            wanted = filter(is_wanted, latest_events(self._cluster.storage, caller.is_admin))
            limit = min(request.limit or DEFAULT_LIMIT, MAX_PAGE_SIZE)
            events = list(itertools.islice(wanted, limit))
            add_titles(self._cluster.storage, self._cluster.snapshots.get(), events)
            return api.ListEventsReply(events=events)

        return await in_lane(read)

    async def Check(self, request: api.CheckRequest, _: Caller) -> api.CheckReply:
        lasting: set[tuple[int, str]] | None = None
        for pause in _LOOKS:
            await asyncio.sleep(pause)
            reply = await in_lane(self._look)
            seen = {(int(finding.kind), finding.subject) for finding in reply.findings}
            if not (lasting := seen if lasting is None else lasting & seen):
                break
        kept = [f for f in reply.findings if lasting and (f.kind, f.subject) in lasting]
        kept += await in_lane(self._file_findings)
        del reply.findings[:]
        # Faults come before what is only unverified.
        reply.findings.extend(sorted(kept, key=lambda f: (not f.kind, f.subject))[:MAX_PAGE_SIZE])
        return reply

    def _look(self) -> api.CheckReply:
        listings = self._provisioner.list_now(self._cluster.snapshots.get(), self._loop.config)
        reports, snapshot = self._sessions.connections.reports(), self._cluster.snapshots.get()
        # The pools of one region all list the same machines.
        listed = ((account, each) for account, each in listings.items() if isinstance(each, list))
        machines = {(account.provider, machine) for account, each in listed for machine in each}
        return api.CheckReply(
            findings=[
                *findings(snapshot, reports, listings),
                *set_aside_findings(snapshot, self._loop.set_aside),
            ],
            nodes=len(snapshot.nodes),
            attempts=sum(len(claims_on(snapshot, node)) for node in snapshot.nodes),
            machines=len(machines),
            version=snapshot.version,
        )
