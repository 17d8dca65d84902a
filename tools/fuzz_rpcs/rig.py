"""A real server in this process, on loopback, with the tokens and agents that a run needs."""

import contextlib
import functools

import grpc
from google.protobuf.message_factory import GetMessageClass

from instance_manager import Client, Server
from instance_manager.common.channels import call_metadata, open_channel
from instance_manager.common.credentials import load_credentials
from instance_manager.v1.agent_pb2 import SendLogRequest
from instance_manager.v1.stream_service_pb2 import Frame
from tests.support.protos import services

METHODS = {method.name: method for service in services() for method in service.methods}
# How each call is opened, where it is not with one request for one reply.
KINDS = {
    **dict.fromkeys(("Connect", "Open", "Stream", "WatchRoutes"), "stream_stream"),
    "SendLog": "stream_unary",
    "PutChunks": "stream_unary",
    "GetChunks": "unary_stream",
    **dict.fromkeys(("ReadLog", "WatchInstances", "WatchNodes", "WatchWorkloads"), "unary_stream"),
}


class Rig:
    """The fuzzer's workloads belong to the user `fuzzer`. Its other calls are an admin's."""

    def __init__(self, folder):
        self._folder, self._user = folder, folder / "fuzzer.yaml"
        self._stack = contextlib.ExitStack()
        self.agents = []
        # What agents upload, after the message that names the request.
        self.log_messages = lambda: ()
        self.node_frames = []

    def start(self):
        enter = self._stack.enter_context
        self.server = enter(Server(self._folder, web="127.0.0.1:0"))
        self.admin = enter(Client(self.server.admin_credentials))
        if not self._user.exists():
            self._user.write_text(self.admin.create_token("fuzzer"))
        self.credentials = load_credentials(self.server.admin_credentials)
        self.callers = {
            "WorkloadService": load_credentials(self._user),
            "FileService": load_credentials(self._user),
            "AgentService": load_credentials(self.server.agent_credentials),
        }
        self._channel = enter(open_channel(grpc, self.credentials, self.credentials.addresses[0]))
        self._uploads = []

    def stop(self):
        for agent in self.agents:
            agent.close()
        self._stack.close()

    def rpc(self, name, form="__call__", caller=None):
        service = (method := METHODS[name]).containing_service
        call = getattr(self._channel, KINDS.get(name, "unary_unary"))(
            f"/{service.full_name}/{name}",
            GetMessageClass(method.input_type).SerializeToString,
            GetMessageClass(method.output_type).FromString,
        )
        caller = caller or self.callers.get(service.name, self.credentials)
        return functools.partial(getattr(call, form), metadata=call_metadata(caller))

    def connect(self, agent):
        agent.connect(self.rpc("Connect"), self._upload_log, self._dial_stream)

    def _dial_stream(self, request_id):
        frames = [Frame(request_id=request_id), *self.node_frames]
        self._uploads = [*self._uploads[-9:], self.rpc("Stream")(iter(frames), timeout=5)]

    def _upload_log(self, request_id):
        messages = [SendLogRequest(request_id=request_id), *self.log_messages()]
        # A call whose future is dropped is cancelled.
        self._uploads = [
            *self._uploads[-9:],
            self.rpc("SendLog", "future")(iter(messages), timeout=5),
        ]
