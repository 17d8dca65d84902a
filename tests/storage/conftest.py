import pytest


@pytest.fixture(params=["sqlite", "redis"])
def shared_url(request, tmp_path):
    """The URL of a store that several processes can open."""
    if request.param == "redis":
        return request.getfixturevalue("redis_url")
    return f"sqlite://{tmp_path}/store.db"
