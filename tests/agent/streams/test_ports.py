"""A forwarded connection goes only where the job's own socket will take it."""

import pytest

from instance_manager.agent.streams.ports import Listener, own_hosts


@pytest.mark.parametrize(
    ("own", "others", "hosts"),
    [
        (["127.0.0.1"], [], ["127.0.0.1"]),
        (["0.0.0.0"], [], ["127.0.0.1"]),
        (["::"], [], ["::1", "127.0.0.1"]),
        ([], ["0.0.0.0", "::"], []),
        # Listening beside another's socket gives no way to it.
        (["127.0.0.2"], ["127.0.0.1"], ["127.0.0.2"]),
        (["::"], ["127.0.0.1"], ["::1"]),
        (["0.0.0.0"], ["127.0.0.1"], []),
        (["127.0.0.1"], ["127.0.0.1"], []),
    ],
)
def test_only_addresses_that_reach_the_jobs_sockets_are_tried(own, others, hosts):
    listeners = [Listener(host, inode) for inode, host in enumerate(own + others)]

    assert list(own_hosts(listeners, range(len(own)))) == hosts
