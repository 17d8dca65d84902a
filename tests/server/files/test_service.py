"""The file service of a real server, on a real folder."""

import contextlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode

from gim_storage import InMemoryStorage
from instance_manager import Client, Controller, Server, WrongState
from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import load_credentials
from instance_manager.common.trees.chunking import tree_id
from instance_manager.server.files import pruning, sharing
from instance_manager.server.peers import Peers
from instance_manager.v1.file_service_pb2 import PutChunksRequest
from instance_manager.v1.workload_pb2 import WorkloadSpec
from instance_manager.v1.workload_service_pb2 import Submission, SubmitRequest
from instance_manager.v1.workload_service_pb2_grpc import WorkloadServiceStub
from tests.support.processes import Site
from tests.support.trees import FileCalls, tree_of
from tests.support.waiting import wait_until

LIMITS = "files: {max_upload: 300KiB, max_upload_files: 5, max_per_user: 1MiB}"


@pytest.fixture(scope="module")
def files_site(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"), forks=True)) as site:
        (site.folder / "gim.yaml").write_text(LIMITS)
        site.up("--config", site.folder / "gim.yaml")
        yield site


@pytest.fixture
def user(files_site):
    return FileCalls(files_site.token(f"user-{os.urandom(4).hex()}"))


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code(), words in caught.value.details()) == (code, True), caught.value


def test_a_stored_tree_comes_back_and_only_changes_are_asked_for(user):
    tree, chunks = tree_of(b"one", b"two", b"three")

    assert user.missing(tree) == [0, 1, 2]
    assert user.store(tree, chunks) == tree_id(tree)
    assert user.get_tree(tree_id(tree)) == tree
    assert user.get_chunks(tree_id(tree)) == chunks
    assert user.get_chunks(tree_id(tree), [2, 0, 2]) == [chunks[2], chunks[0], chunks[2]]
    assert user.missing(tree_of(b"one", b"2", b"three")[0]) == [1]


def test_an_empty_folder_can_be_stored(user):
    assert user.get_chunks(user.store(*tree_of())) == []


def test_a_tree_is_refused_until_all_its_chunks_are_there(user):
    tree, chunks = tree_of(b"one", b"two")
    user.put_chunks(chunks[:1])

    with refused(StatusCode.NOT_FOUND):
        user.put_tree(tree)
    with refused(StatusCode.INVALID_ARGUMENT, "SHA-256"):
        wrong = PutChunksRequest(chunk=chunks[0], sha256=tree.chunks[1].sha256)
        user.call("PutChunks", iter([wrong]))
    assert user.missing(tree) == [1]


def test_a_hash_neither_opens_nor_reveals_another_users_files(files_site, user):
    tree, chunks = tree_of(b"secret")
    admin = FileCalls(files_site.credentials)
    stored = admin.store(tree, chunks)
    job = files_site.client().submit(["true"], hold=True)
    namesake = FileCalls(files_site.token(job.owner))

    for other in (user, namesake):
        assert other.missing(tree) == [0]
        with refused(StatusCode.NOT_FOUND):
            other.get_chunks(stored)
        with refused(StatusCode.NOT_FOUND):
            other.put_tree(tree)
        other.scope.workload_id = job.id
        with refused(StatusCode.PERMISSION_DENIED):
            other.get_tree(stored)
    admin.scope.workload_id = job.id
    with refused(StatusCode.NOT_FOUND):
        admin.get_tree(stored)


def test_an_agents_token_alone_reaches_nothing(files_site):
    job = files_site.client().submit(["true"], hold=True)
    for scope in ({}, {"workload_id": job.id, "node_name": "a", "node_key": "wrong"}):
        agent = FileCalls(files_site.data / "agent.yaml", **scope)
        with refused(StatusCode.PERMISSION_DENIED):
            agent.put_chunks(tree_of(b"x")[1])
        with refused(StatusCode.PERMISSION_DENIED):
            agent.get_tree("0" * 64)


@pytest.mark.parametrize(
    ("contents", "field", "words"),
    [([bytes(301 * 1024)], "file_bytes", "max_upload`"), ([b"x"] * 6, "entries", "upload_files")],
)
def test_a_tree_past_a_limit_is_refused_whatever_it_declares(user, contents, field, words):
    tree, chunks = tree_of(*contents)
    with refused(StatusCode.INVALID_ARGUMENT, words):
        user.missing(tree)

    setattr(tree, field, getattr(tree, field) - (1024 if field == "file_bytes" else 1))
    with refused(StatusCode.INVALID_ARGUMENT, "hold more than"):
        user.store(tree, chunks)


def test_uploads_at_the_same_time_do_not_pass_the_total(user):
    def send(_):
        with contextlib.suppress(grpc.RpcError):
            user.put_chunks(tree_of(os.urandom(250_000))[1])
            return True

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(send, range(8))).count(True) == 4
    assert 1_000_000 < user.used() <= 2**20
    with refused(StatusCode.FAILED_PRECONDITION, "would pass your limit of 1"):
        user.missing(tree_of(bytes(100_000))[0])


def test_a_damaged_chunk_is_not_served_and_the_next_upload_mends_it(files_site, user):
    tree, chunks = tree_of(b"precious")
    stored = user.store(tree, chunks)
    (path,) = files_site.data.glob(f"files/*/chunks/*/{tree.chunks[0].sha256.hex()}")
    path.write_bytes(bytes(len(chunks[0])))

    with refused(StatusCode.NOT_FOUND, "damaged"):
        user.get_chunks(stored)
    assert user.get_chunks(user.store(tree, chunks)) == chunks


def test_stored_files_are_private(files_site, user):
    user.store(*tree_of(b"x"))

    modes = {stat.S_IMODE(path.stat().st_mode) for path in files_site.data.glob("files/**/*")}
    assert modes == {0o600, 0o700}


def start(folder, name="server", url="", **files):
    (config := folder / f"{name}.yaml").write_text(f"files: {files}")
    return Server(folder / name, config=config, store=url)


def test_files_and_totals_outlast_a_restart(tmp_path):
    tree, chunks = tree_of(bytes(50_000), b"small")
    with start(tmp_path) as server:
        admin = FileCalls(server.admin_credentials)
        stored, _ = admin.store(tree, chunks), admin.put_chunks(chunks)
        used = admin.used()
    with start(tmp_path) as server:
        admin = FileCalls(server.admin_credentials)
        assert admin.used() == used == len(chunks[0]) + 2 * 4096
        assert admin.get_chunks(stored) == chunks


@pytest.mark.parametrize(
    ("files", "code", "words"),
    [
        ({"min_free": "1000TiB"}, StatusCode.FAILED_PRECONDITION, "is full"),
        ({"store": "/dev/null/files"}, StatusCode.UNAVAILABLE, "cannot use its file store"),
    ],
)
def test_a_full_or_broken_file_store_refuses_only_files(tmp_path, files, code, words):
    with start(tmp_path, **files) as server, Client(server.admin_credentials) as client:
        admin, (tree, chunks) = FileCalls(server.admin_credentials), tree_of(b"x")
        with refused(code, words):
            admin.missing(tree)
        with refused(code, words):
            admin.put_chunks(chunks)
        assert client.submit(["true"], hold=True).id


def test_another_file_store_is_refused_until_it_is_adopted(tmp_path):
    tree, chunks = tree_of(b"x")
    with start(tmp_path) as server:
        stored = FileCalls(server.admin_credentials).store(tree, chunks)
    (tmp_path / "server/files").rename(tmp_path / "unmounted")
    with start(tmp_path) as server:
        admin = FileCalls(server.admin_credentials)
        with refused(StatusCode.UNAVAILABLE, "another file store"):
            admin.get_tree(stored)
        with pytest.raises(grpc.RpcError, match="another file store") as caught:
            admin.missing(tree)

        mark = Path(caught.value.details().rpartition(" ")[2])
        mark.parent.mkdir(parents=True)
        mark.touch()
        assert admin.store(tree, chunks) == stored


def submit(credentials, update=False, **fields):
    spec = WorkloadSpec(command=["true"], **{"wait_for_nodes": True, **fields})
    request = SubmitRequest(submissions=[Submission(spec=spec)], update_services=update)
    given = load_credentials(credentials)
    with grpc.insecure_channel(given.addresses[0]) as channel:
        call = WorkloadServiceStub(channel).Submit
        return call(request, metadata=call_metadata(given), timeout=60).workloads[0]


def test_a_submit_needs_its_upload_to_be_the_submitters_own(files_site, user):
    stored, ada = user.store(*tree_of(b"mine")), files_site.token("ada")

    with refused(StatusCode.NOT_FOUND, "not in the file store"):
        submit(ada, upload=stored, hold=True)
    FileCalls(ada).store(*tree_of(b"mine"))
    job = submit(ada, upload=stored, hold=True)
    assert FileCalls(files_site.credentials, workload_id=job.id).get_chunks(stored)


def test_an_admins_update_of_a_service_gives_its_owner_the_upload(files_site):
    bob, service = files_site.token("bob"), {"kind": "SERVICE", "name": "web", "replicas": 0}
    tree, chunks = tree_of(b"new version")
    stored = FileCalls(files_site.credentials).store(tree, chunks)
    submit(bob, **service)

    assert submit(files_site.credentials, update=True, upload=stored, **service).owner == "bob"
    assert FileCalls(bob).get_chunks(stored) == chunks


def test_pruning_frees_all_that_unfinished_workloads_do_not_need(tmp_path, monkeypatch):
    (needed, chunks), old = tree_of(b"shared", b"needed"), tree_of(b"shared", bytes(90_000))
    with start(tmp_path) as server, Client(server.admin_credentials) as client:
        files = FileCalls(server.admin_credentials)
        submit(server.admin_credentials, upload=files.store(needed, chunks), hold=True)
        before = files.used()
        client.cancel(submit(server.admin_credentials, upload=files.store(*old), hold=True))
        files.put_chunks(tree_of(b"abandoned")[1])
        assert client.prune(0).freed_bytes == 0  # All of it was used a moment ago.

        monkeypatch.setattr(pruning, "RECENT_SECONDS", 0)
        assert client.prune("1h").freed_bytes == 4096
        assert client.prune(0).used_bytes == before
        assert files.get_chunks(tree_id(needed)) == chunks
        assert files.missing(old[0]) == [1]


@pytest.mark.parametrize("is_shared", [True, False])
def test_two_servers_accept_files_only_if_they_share_a_file_store(tmp_path, is_shared):
    url, (tree, chunks) = f"sqlite://{tmp_path}/store.db", tree_of(b"x")
    (tmp_path / "disk").mkdir()
    (tmp_path / "mount").symlink_to("disk")
    second = str(tmp_path / ("mount" if is_shared else "other"))
    with start(tmp_path, "a", url, store=str(tmp_path / "disk")) as leader:
        files = FileCalls(leader.admin_credentials)
        with start(tmp_path, "b", url, store=second):
            wait_until(lambda: list(Path(second).glob("*/server-*")))
            if is_shared:
                wait_until(lambda: len(list(Path(second).glob("*/server-*"))) == 2)
                assert files.store(tree, chunks)
                return
            with refused(StatusCode.FAILED_PRECONDITION, f"{tmp_path / 'b'} has another"):
                files.missing(tree)
            with refused(StatusCode.FAILED_PRECONDITION, "files.store"):
                submit(leader.admin_credentials, keep=["out"])
            assert submit(leader.admin_credentials).id
        assert files.store(tree, chunks)


def test_a_server_that_crashed_and_was_moved_does_not_block_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(Peers, "leave", lambda _: None)
    monkeypatch.setattr(sharing, "ANSWER_SECONDS", 0.1)
    tree, chunks = tree_of(b"x")
    with start(tmp_path, "old") as server:
        stored = FileCalls(server.admin_credentials).store(tree, chunks)
    (tmp_path / "old").rename(tmp_path / "new")

    with start(tmp_path, "new") as server:
        assert FileCalls(server.admin_credentials).store(tree, chunks) == stored
        assert submit(server.admin_credentials, keep=["out"]).id


@pytest.mark.parametrize("fields", [{"upload": "0" * 64}, {"keep": ["out"]}])
def test_a_controller_says_that_it_has_no_file_store(fields):
    with pytest.raises(WrongState, match="a Controller has none"):
        Controller(InMemoryStorage()).submit(WorkloadSpec(command=["true"], **fields))
