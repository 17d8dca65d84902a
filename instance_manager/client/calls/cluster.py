"""Tokens, events, the consistency check and stored files."""

import functools
from typing import TYPE_CHECKING

from instance_manager.client.calls.base import Calls, as_text
from instance_manager.client.options import Reference
from instance_manager.client.rpc import Rpc
from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import WrongState
from instance_manager.common.units import parse_duration
from instance_manager.v1 import cluster_service_pb2 as api
from instance_manager.v1.cluster_pb2 import Event, Token

if TYPE_CHECKING:
    from instance_manager.v1.file_service_pb2 import PruneFilesReply

_rpc = functools.partial(Rpc, api)


class ClusterCalls(Calls):
    """The calls about who may use the cluster, and what has happened to it."""

    async def create_token(self, name: str, *, role: str = "user") -> str:
        """Returns the text of a credentials file, which is the only copy of the secret."""
        number = dict(Token.Role.items()).get(role.upper(), Token.ROLE_UNSPECIFIED)
        request = api.CreateTokenRequest(name=as_text(name), role=number)
        reply = await self._call(_rpc("CreateToken"), request)
        return Credentials(tuple(reply.addresses), reply.secret, reply.ca).to_yaml()

    async def whoami(self) -> str:
        """The name of this client's token, which owns the work that it submits."""
        reply = await self._call(_rpc("GetCapabilities"), api.GetCapabilitiesRequest())
        if not reply.caller:
            raise WrongState("the server is too old to say who is calling; upgrade it")
        return str(reply.caller)

    async def tokens(self) -> list[Token]:
        request = api.ListTokensRequest()
        return list((await self._call(_rpc("ListTokens"), request)).tokens)

    async def revoke_token(self, token: str) -> list[Token]:
        """By id, or all of a name's."""
        request = api.RevokeTokenRequest(token=as_text(token))
        return list((await self._call(_rpc("RevokeToken"), request)).tokens)

    async def create_api_key(self, name: str = "") -> str:
        """Returns the only copy of a secret that calls services through a gateway, and does nothing
        else. It acts for you or, if you are an admin, for `name`."""
        request = api.CreateApiKeyRequest(name=as_text(name))
        return str((await self._call(_rpc("CreateApiKey"), request)).secret)

    async def api_keys(self) -> list[Token]:
        """Your own, or everyone's if you are an admin."""
        return list((await self._call(_rpc("ListApiKeys"), api.ListTokensRequest())).tokens)

    async def revoke_api_key(self, key_id: str) -> Token:
        request = api.RevokeApiKeyRequest(key_id=as_text(key_id))
        revoked: Token = (await self._call(_rpc("RevokeApiKey"), request)).tokens[0]
        return revoked

    async def events(
        self, name: Reference = "", *, limit: int = 50, user: str = "", kind: str = ""
    ) -> list[Event]:
        """Who changed what and why, the latest first."""
        request = api.ListEventsRequest(
            name=as_text(name), limit=limit, actor=as_text(user), kind=as_text(kind)
        )
        return list((await self._call(_rpc("ListEvents"), request)).events)

    async def check(self) -> api.CheckReply:
        """Compare the store with the agents and providers. All is well if there is no finding."""
        request = api.CheckRequest()
        reply: api.CheckReply = await self._call(_rpc("Check"), request, None)
        return reply

    async def prune(self, older_than: str | float) -> "PruneFilesReply":
        """Delete your uploads and kept files that no unfinished workload names, and that were last
        stored or submitted at least this long ago, such as "7d"."""
        from instance_manager.v1 import file_service_pb2 as files

        request = files.PruneFilesRequest(older_than_seconds=parse_duration(str(older_than)))
        reply: PruneFilesReply = await self._call(Rpc(files, "PruneFiles"), request, None)
        return reply
