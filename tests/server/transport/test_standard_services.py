import contextlib

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from instance_manager import Server
from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import load_credentials
from instance_manager.server.auth import authorizer
from instance_manager.server.transport import health as health_service
from tests.support.waiting import wait_until


@pytest.fixture
def channel(shared_site):
    with grpc.insecure_channel(shared_site.address) as channel:
        yield channel


@pytest.mark.parametrize("service", ["", "store", "gim.v1.WorkloadService"])
def test_health_needs_no_token(channel, service):
    health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
    request.service = service

    replies = [health.Check(request, timeout=30), next(health.Watch(request, timeout=30))]

    assert [reply.status for reply in replies] == [health_pb2.HealthCheckResponse.SERVING] * 2


def test_strangers_watches_cannot_fail_a_health_check(tmp_path, monkeypatch):
    for module in (authorizer, health_service):
        monkeypatch.setattr(module, "MAX_OPEN_CALLS", 1)
    with Server(tmp_path) as server:
        (address,) = load_credentials(server.admin_credentials).addresses
        with grpc.insecure_channel(address) as channel:
            health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
            next(first := health.Watch(request, timeout=30))

            assert health.Watch(request, timeout=30).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert health.Check(request, timeout=30).status
            first.cancel()
            wait_until(lambda: is_answered(health.Watch(request, timeout=30)))


def is_answered(watch):
    with contextlib.suppress(grpc.RpcError):
        return next(watch)


def test_reflection_describes_the_services_to_a_caller_with_a_token(shared_site, channel):
    def ask(metadata, **question):
        request = reflection_pb2.ServerReflectionRequest(**question)
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        return next(stub.ServerReflectionInfo(iter([request]), metadata=metadata, timeout=30))

    token = call_metadata(load_credentials(shared_site.credentials))
    names = [
        service.name for service in ask(token, list_services="").list_services_response.service
    ]
    pool, found = DescriptorPool(), ask(token, file_by_filename="instance_manager/v1/cluster.proto")
    pool.AddSerializedFile(found.file_descriptor_response.file_descriptor_proto[0])

    assert "gim.v1.WorkloadService" in names
    assert pool.FindMessageTypeByName("gim.v1.Event")
    with pytest.raises(grpc.RpcError) as refused:
        ask((), list_services="")
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
