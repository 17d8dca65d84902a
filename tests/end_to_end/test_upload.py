"""`--upload`, from the client's folder to the attempt's copy."""

import asyncio
import io
import os
import pwd
import random
import tempfile
from pathlib import Path

import pytest

from instance_manager import AsyncClient, InvalidInput
from instance_manager.client.files.link import ClientLink
from tests.support.processes import assert_one_line_error, until_exists
from tests.support.registry import Registry
from tests.support.trees import FileCalls
from tests.support.waiting import wait_until


@pytest.fixture
def code(tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "run.sh").write_text(f"#!/bin/sh\necho {tmp_path.name}\n")
    (folder / "run.sh").chmod(0o750)
    return folder


def output(client, job):
    assert (ended := client.wait(job, timeout=60)).state == job.SUCCEEDED, ended.reason
    return b"".join(client.logs(job)).decode()


def scratch_of(client, job):
    shown = client.show(job)
    return Path((shown.replicas or shown.ended)[0].parts[0].scratch_dir)


def add_chunks(folder, count):
    for number in range(count):
        (folder / f"{number}.bin").write_bytes(random.randbytes(300_000))


def test_a_job_runs_in_a_private_copy_of_the_folder_as_it_was(shared_site, code):
    (code / "empty").mkdir()
    (code / "link").symlink_to("run.sh")
    (code / "away").symlink_to("../x")
    (code / ".gitignore").write_text(".*")
    script = "./link; ls -A; stat -c %a . run.sh; printenv PWD"
    done = shared_site.gim("submit", "--hold", "--upload", code, "sh", "-c", script)
    assert done.stdout.strip().isdigit()
    assert done.stderr.endswith("lead outside the job's copy: 'away'\n")
    (code / "run.sh").write_text("exit 1")
    client = shared_site.client()
    client.release(job := client.show(done.stdout.strip()))
    *seen, folder = output(client, job).split()
    assert seen == [code.parent.name, "away", "empty", "link", "run.sh", "700", "750"]
    assert f"{folder} on a" in shared_site.out("show", job.id)
    wait_until(lambda: not os.path.lexists(folder))
    assert output(client, client.resubmit(job)).split()[:-1] == seen


def test_what_a_job_wrote_outlasts_the_rest_of_its_copy(shared_site, code):
    (code / "edited").write_text("a")
    script = f"echo b >> edited; mkdir out; echo c > out/new; chmod 0 out; ln -s {code} home"
    client = shared_site.client()
    output(client, job := client.submit(["sh", "-c", script], upload=code))
    folder = scratch_of(client, job)
    wait_until(lambda: not (folder / "run.sh").exists())
    assert [(folder / name).read_text() for name in ("edited", "out/new")] == ["ab\n", "c\n"]
    assert (code / "run.sh").exists()


def test_working_dir_is_a_folder_inside_the_upload(shared_site, code):
    (code / "sub").mkdir()
    client = shared_site.client()
    for inside in ("sub", code / "sub"):
        job = client.submit(["../run.sh"], upload=code, working_dir=inside)
        assert output(client, job) == f"{code.parent.name}\n"
    for wrong, cause in (("/usr", "is outside"), ("../x", "is outside"), ("x", "has no folder")):
        with pytest.raises(InvalidInput, match=cause):
            client.submit(["true"], upload=code, working_dir=wrong)


def test_exec_starts_in_the_same_folder_of_the_copy(shared_site, code):
    (code / "sub").mkdir()
    client = shared_site.client()
    job = client.submit(["sleep", "60"], upload=code, working_dir="sub")
    wait_until(lambda: client.show(job).state == job.RUNNING)
    assert shared_site.out("exec", job.id, "--", "../run.sh").strip() == code.parent.name
    client.cancel(job)


def test_a_service_rolls_over_only_when_its_upload_has_changed(shared_site, code):
    file = code.parent / "service.yaml"
    file.write_text("{kind: service, name: web, replicas: 0, upload: code, command: [./run.sh]}")
    client = shared_site.client()
    assert client.apply(file)[0].revision == 0
    os.utime(code / "run.sh", (1, 1))
    assert client.apply(file)[0].revision == 0
    (code / "run.sh").write_text("new")
    assert client.apply(file)[0].revision == 1
    client.cancel("web")


def test_a_dry_run_and_a_refused_upload_send_nothing(shared_site, code):
    client, files = shared_site.client(), FileCalls(shared_site.credentials)
    used = files.used()
    client.dry_run(["true"], upload=code)
    with (code / "huge").open("wb") as file:
        file.truncate(2**40)
    done = shared_site.gim("submit", "--upload", code, "true")
    assert_one_line_error(done, "the limit is", "largest files are 'huge' (1024 GiB)", ".gimignore")
    assert files.used() == used
    with pytest.raises(InvalidInput, match="Not a directory"):
        client.submit(["true"], upload=code / "run.sh")
    with pytest.raises(InvalidInput, match="is empty"):
        client.submit(["true"], upload="")


def test_the_async_client_uploads_and_a_repeat_submits_nothing(shared_site, code):
    async def main():
        async with AsyncClient(shared_site.credentials) as client:
            await client.run(["./run.sh"], upload=code, output=(out := io.BytesIO()))
            jobs = [await client.submit(["true"], upload=code, idempotency_key="k") for _ in "12"]
            return out.getvalue().decode(), len({job.id for job in jobs})

    assert asyncio.run(main()) == (f"{code.parent.name}\n", 1)


def test_a_job_that_cannot_enter_its_folder_is_told_about_upload(shared_site, code, monkeypatch):
    client = shared_site.client()
    (gone := code / "gone").mkdir()
    monkeypatch.chdir(gone)
    job = client.submit(["pwd"], hold=True)
    monkeypatch.chdir(code)
    gone.rmdir()
    client.release(job)
    advice, folder = output(client, job).splitlines()
    assert "--upload" in advice
    assert scratch_of(client, job) == Path(folder)


def test_a_damaged_chunk_fails_only_the_job_that_needs_it(shared_site, code):
    client = shared_site.client()
    job = client.submit(["true"], upload=code, hold=True)
    stored = (file for file in (shared_site.data / "files").rglob("*") if file.is_file())
    (chunk,) = (file for file in stored if code.parent.name.encode() in file.read_bytes())
    chunk.write_bytes(chunk.read_bytes().replace(b"echo", b"evil"))
    client.release(job)
    assert "cannot fetch its upload" in client.wait(job).reason
    output(client, client.submit(["true"]))
    assert output(client, client.submit(["./run.sh"], upload=code)) == f"{code.parent.name}\n"


def test_an_upload_goes_on_whenever_its_server_is_killed(site, code, monkeypatch):
    add_chunks(code, 4)
    servers, kills = [site.server()], ["FindMissingChunks", "mid-stream", "PutTree"]
    call, put_chunks = ClientLink.call, ClientLink.put_chunks

    def reach(stage):
        if stage in kills:
            kills.remove(stage)
            servers[-1].crash()
            servers.append(site.server())

    async def killing_call(self, name, request):
        reach(name)
        return await call(self, name, request)

    async def killing_put(self, next_message):
        sent = []

        async def message():
            reach("mid-stream" if len(sent) == 2 else "")
            sent.append(await next_message())
            return sent[-1]

        await put_chunks(self, message)

    monkeypatch.setattr(ClientLink, "call", killing_call)
    monkeypatch.setattr(ClientLink, "put_chunks", killing_put)
    client = site.client()
    job = client.submit(["diff", "-r", ".", code], upload=code, wait_for_nodes=True)
    assert not kills
    servers[-1].crash()
    site.server()
    site.agent("a")
    assert output(client, job) == ""


@pytest.mark.slow
def test_a_gang_and_a_killed_agent_leave_no_copy_behind(site, code):
    site.server()
    flags = "--scratch-dir", (scratch := site.folder / "scratch")
    first, _ = site.agent("a", *flags), site.agent("b", *flags)
    client = site.client()
    job = client.submit(until_exists(site.folder / "go"), upload=code, nodes=2)
    client.wait(job, until="running", timeout=60)
    first.crash()
    site.agent("a", *flags)
    assert len(list(scratch.glob("*/run.sh"))) == 2
    (site.folder / "go").touch()
    output(client, job)
    wait_until(lambda: not [*scratch.iterdir(), *site.folder.glob("*/agent/scratch/*")])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run work as another account")
def test_a_copy_belongs_to_the_jobs_account(shared_site, code):
    client = shared_site.client(shared_site.token("nobody"))
    job = client.submit(["stat", "-c", "%u", ".", "run.sh"], upload=code)
    assert output(client, job).split() == [str(pwd.getpwnam("nobody").pw_uid)] * 2
    folder = scratch_of(client, job)
    assert folder.parent == Path(tempfile.gettempdir())
    wait_until(lambda: not folder.exists())


@pytest.mark.programs("apptainer", "docker-registry", "busybox")
@pytest.mark.slow
def test_a_container_sees_the_whole_copy(site, code):
    (code / "sub").mkdir()
    with Registry(site.folder / "registry") as registry:
        site.up()
        client = site.client()
        job = client.submit(["../run.sh"], upload=code, working_dir="sub", image=registry.push())
        assert output(client, job) == f"{code.parent.name}\n"
