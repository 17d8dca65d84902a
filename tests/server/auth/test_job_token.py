import queue

import grpc
import pytest

from instance_manager import Client, InvalidInput, PermissionDenied, Task, Unauthenticated
from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import client_credentials
from instance_manager.v1.stream_service_pb2 import Frame
from instance_manager.v1.stream_service_pb2_grpc import StreamServiceStub
from instance_manager.v1.workload_service_pb2 import GetWorkloadRequest
from tests.support.waiting import wait_until

VARIABLE = "GIM_JOB_CREDENTIALS"


@pytest.fixture
def job(shared_site, tmp_path, monkeypatch):
    """A running job. This process has its credential, and no credentials file."""
    admin, file = shared_site.client(), tmp_path / "variable"
    script = f"echo ${VARIABLE} > {file}; exec sleep 600"
    job = admin.wait(admin.submit(["sh", "-c", script], job_token=True), until="running")
    monkeypatch.setenv(VARIABLE, wait_until(lambda: file.exists() and file.read_text().strip()))
    monkeypatch.setenv("GIM_CREDENTIALS", str(tmp_path / "missing.yaml"))
    yield job
    if not admin.show(job).finished_at:
        admin.wait(admin.cancel(job, force=True))


@pytest.mark.parametrize("target", [{"port": {"port": 80}}, {"task": {}}])
def test_it_opens_neither_a_port_nor_the_terminal_of_its_own_job(shared_site, job, target):
    frames = iter([Frame(open={"workload": job.id, **target})])
    metadata = call_metadata(client_credentials(None)[-1])
    with grpc.insecure_channel(shared_site.address) as channel:
        call = StreamServiceStub(channel).Open(frames, metadata=metadata, timeout=30)
        assert call.code() == grpc.StatusCode.PERMISSION_DENIED


def test_it_serves_its_job_with_no_file_and_ends_with_the_attempt(shared_site, job):
    with Client() as own:
        assert own.exec(job.id, ["echo", "in"]).stdout == b"in\n"
        own.signal(job.id, "CONT")
        with pytest.raises(PermissionDenied, match="GIM_CREDENTIALS"):
            own.submit(["true"])
        own.requeue(job.id)
        attempt = job.replicas[0].attempt_id
        admin = shared_site.client()
        wait_until(lambda: {r.attempt_id for r in admin.show(job).replicas} - {attempt})
        with pytest.raises(Unauthenticated, match="attempt has ended"):
            own.show(job.id)


def test_the_users_file_serves_other_calls_and_their_jobs_do_not_inherit_it(
    shared_site, job, monkeypatch
):
    token = client_credentials(None)[-1].token
    monkeypatch.setenv("GIM_CREDENTIALS", str(shared_site.credentials))
    with Client() as client:
        inner = client.wait(client.submit(["sh", "-c", f'test -z "${VARIABLE}"']))
        assert inner.state == inner.SUCCEEDED
        assert client.run_task(job, Task(["sh", "-c", "exit 3"])).code == 3
        assert not [e for e in client.events() if e.name == job.id and "task" in e.action]
        assert client.cancel(job.id).id == job.id
    files = (file for file in shared_site.folder.rglob("*") if file.is_file())
    assert not [file for file in files if token.encode() in file.read_bytes()]


def test_a_stream_that_is_still_open_ends_with_the_attempt(shared_site, job):
    silence, metadata = queue.SimpleQueue(), call_metadata(client_credentials(None)[-1])
    with grpc.insecure_channel(shared_site.address) as channel:
        opening = channel.stream_stream("/gim.v1.StreamService/Open")
        call = opening(iter(silence.get, None), metadata=metadata, timeout=30)
        # A later call on the same connection shows that the stream has arrived.
        request = GetWorkloadRequest(workload=job.id).SerializeToString()
        channel.unary_unary("/gim.v1.WorkloadService/GetWorkload")(request, metadata=metadata)
        assert not call.done()
        shared_site.client().cancel(job, force=True)

        assert call.code() == grpc.StatusCode.UNAUTHENTICATED
        silence.put(None)


def test_a_changed_token_is_refused_and_none_can_be_created(shared_site, job, tmp_path):
    own = client_credentials(None)[-1]
    prefix, workload, proof, attempt = own.token.split(".")
    file = tmp_path / "changed.yaml"
    file.write_text(
        own.to_yaml().replace(own.token, f"{prefix}.{workload}.{proof[::-1]}.{attempt}")
    )

    with pytest.raises(Unauthenticated):
        shared_site.client(file).show(job.id)
    with pytest.raises(InvalidInput):
        shared_site.client().create_token("someone", role="job")
