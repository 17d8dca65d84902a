import pytest

from gim_storage.formats import FORMATS_TABLE
from instance_manager import InvalidInput, NotFound, PermissionDenied
from instance_manager.controller.commands import api_keys, tokens
from instance_manager.controller.commands.auth import Caller
from instance_manager.v1.cluster_pb2 import Token
from tests.support.races import before_next_commit
from tests.support.world import ADMIN

ADA, NAMESAKE = Caller("ada", is_admin=False), Caller(ADMIN.name, is_admin=False)


@pytest.fixture
def cluster(world):
    for caller in (ADMIN, NAMESAKE, Caller("boss", is_admin=True), ADA):
        add_token(world.loop.cluster, caller)
    return world.loop.cluster


def add_token(cluster, caller):
    token = tokens.checked_token(caller.name, Token.ADMIN if caller.is_admin else Token.USER)
    tokens.create_token(cluster, token, "test")
    return token.id


def id_of(cluster, name, role):
    listed = tokens.listed_tokens(cluster.snapshots.get()).values()
    return next(token.id for token in listed if (token.name, token.role) == (name, role))


def key_ids(cluster, caller=ADMIN):
    return {key.id for key in api_keys.listed(cluster.snapshots.get(), caller).values()}


def test_a_user_manages_only_their_own_keys_even_with_an_admins_name(cluster):
    admins, adas, own = (api_keys.create(cluster, "", c)[0] for c in (ADMIN, ADA, NAMESAKE))

    assert (admins.of_admin, own.of_admin) == (True, False)
    assert key_ids(cluster, NAMESAKE) == {own.id}
    for other in (admins.id, adas.id, id_of(cluster, ADMIN.name, Token.USER)):
        with pytest.raises(NotFound):
            api_keys.revoke(cluster, other, NAMESAKE)
    with pytest.raises(PermissionDenied):
        api_keys.create(cluster, "ada", NAMESAKE)
    api_keys.revoke(cluster, own.id, NAMESAKE)
    assert key_ids(cluster) == {admins.id, adas.id}


def test_keys_end_with_their_members_last_token(cluster):
    second, webapp = add_token(cluster, ADA), api_keys.create(cluster, "webapp", ADMIN)[0]
    admins, adas, namesakes = (api_keys.create(cluster, "", c)[0] for c in (ADMIN, ADA, NAMESAKE))

    tokens.revoke(cluster, second, ADMIN)
    assert key_ids(cluster) == {webapp.id, admins.id, adas.id, namesakes.id}
    tokens.revoke(cluster, id_of(cluster, "ada", Token.USER), ADMIN)
    tokens.revoke(cluster, id_of(cluster, ADMIN.name, Token.ADMIN), ADMIN)
    assert key_ids(cluster) == {webapp.id, namesakes.id}


def test_no_key_survives_a_race_with_its_members_revocation(cluster):
    before_next_commit(cluster.storage, lambda: api_keys.create(cluster, "", ADA))
    assert len(tokens.revoke(cluster, "ada", ADMIN)) == 2

    add_token(cluster, ADA)
    before_next_commit(cluster.storage, lambda: tokens.revoke(cluster, "ada", ADMIN))
    with pytest.raises(PermissionDenied):
        api_keys.create(cluster, "", ADA)
    assert key_ids(cluster) == set()


def test_a_name_has_only_so_many_keys(cluster):
    for _ in range(api_keys.MAX_KEYS_PER_NAME):
        api_keys.create(cluster, "", NAMESAKE)

    with pytest.raises(InvalidInput, match="revoke one"):
        api_keys.create(cluster, "", NAMESAKE)
    assert api_keys.create(cluster, "", ADMIN)


def test_a_key_keeps_earlier_servers_out_and_a_gateways_token_does_not(cluster):
    tokens.create_token(cluster, tokens.checked_token("edge", Token.GATEWAY), "test")
    assert not cluster.storage.get(FORMATS_TABLE, ["3"])[0]

    api_keys.create(cluster, "", ADA)
    assert cluster.storage.get(FORMATS_TABLE, ["3"])[0]
