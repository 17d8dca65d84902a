"""An agent's stream, driven by hand."""

import queue

import grpc

from instance_manager.common.channels import call_metadata, open_channel
from instance_manager.common.credentials import load_credentials
from instance_manager.v1.agent_pb2 import AgentMessage, Hello
from instance_manager.v1.agent_pb2_grpc import AgentServiceStub
from tests.support.world import KEY, inventory


class HandAgent:
    def __init__(self, credentials, name, key=KEY, **offered):
        credentials, self._outbox = load_credentials(credentials), queue.SimpleQueue()
        self._channel = open_channel(grpc, credentials, credentials.addresses[0])
        whole = inventory(name, 1, **offered)
        self.send(hello=Hello(node_name=name, node_key=key, inventory=whole))
        self.replies = AgentServiceStub(self._channel).Connect(
            iter(self._outbox.get, None), metadata=call_metadata(credentials), timeout=60
        )

    def send(self, **message):
        self._outbox.put(AgentMessage(**message))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._outbox.put(None)
        self._channel.close()
