import contextlib
import os
from pathlib import Path

import pytest

from instance_manager import Workload
from tests.support.processes import Site, assert_one_line_error
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("kept"), forks=True)) as site:
        for name in ("tmp", "code"):
            (site.folder / name).mkdir()
        site.folder.joinpath("code/step").write_text("0\n")
        site.folder.joinpath("gim.yaml").write_text("files: {max_keep: 8MiB, min_free: 0}")
        site.env["TMPDIR"] = str(site.folder / "tmp")
        site.server("--config", site.folder / "gim.yaml")
        site.agents = {name: site.agent(name) for name in "ab"}
        yield site


def submit(site, script, **options):
    place = {} if "working_dir" in options else {"upload": site.folder / "code"}
    return site.client().submit(["sh", "-ec", script], **place, **options)


def finished(site, script, **options):
    return site.client().wait(submit(site, script, **options), timeout=30)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): path.read_text().strip() for path in files}


def test_a_checkpoint_follows_an_evicted_job_and_is_downloaded(site, tmp_path):
    script = f"""
        if [ $(cat step) = 1 ]; then echo $GIM_NODE $(stat -c %Y step) > out/end; exit; fi
        mkdir out; ln -s /etc out/link
        trap 'echo 1 > step; touch -d @1000 step; exit 0' TERM
        touch {tmp_path}/began; sleep 60 & wait
    """
    job, client = submit(site, script, keep=["step", "./out/", "typo"], gpus=1), site.client()
    wait_until((tmp_path / "began").exists)
    assert_one_line_error(site.gim("download", job.id, tmp_path / "got"), "no files yet")
    first = client.show(job).replicas[0].parts[0].node

    client.drain(first, deadline=0)
    assert client.wait(job, timeout=30).state == Workload.SUCCEEDED
    client.uncordon(first)
    done = site.gim("download", job.id, tmp_path / "got")

    assert contents(tmp_path / "got") == {"step": "1", "out/end": f"{'ab'.strip(first)} 1000"}
    assert os.readlink(tmp_path / "got/out/link") == "/etc"  # noqa: PTH115
    assert "nothing at 'typo'" in done.stderr
    assert "nothing at 'typo'" in site.out("show", job.id)
    stranger = site.gim(
        "download", job.id, "x", env=site.env | {"GIM_CREDENTIALS": str(site.token("eve"))}
    )
    assert stranger.returncode
    assert not (site.folder / "x").exists()


@pytest.mark.slow
def test_every_part_gets_all_parts_files_and_what_one_deletes_stays_deleted(site, tmp_path):
    script = """
        mkdir -p out; n=$(cat out/n || echo 0); seen=$(ls out | xargs)
        echo $seen > out/shard-$NODE_RANK
        if [ $NODE_RANK = 0 ]; then rm -f out/model-*; touch out/model-$n; expr $n + 1 >out/n; fi
        [ $n = 1 ] && exit
        touch MEET/$NODE_RANK; until [ -e MEET/0 -a -e MEET/1 ]; do sleep 0.02; done; exit 1
    """.replace("MEET", str(tmp_path))
    job = finished(site, script, keep="out", nodes=2)

    again = site.client().wait(site.client().resubmit(job), timeout=30)
    site.client().download(again, tmp_path / "got")

    seen = "model-0 n shard-0 shard-1"
    assert contents(tmp_path / "got/out") == {
        "model-1": "",
        "n": "2",
        "shard-0": seen,
        "shard-1": seen,
    }


def test_a_shared_folder_gets_back_what_it_lacks_and_keeps_what_is_newer(site, tmp_path):
    script = "[ -e newer ] || { echo stored | tee gone older newer; exit 1; }"
    job = finished(site, script, keep=".", working_dir=tmp_path)
    (tmp_path / "gone").unlink()
    for name, time in (("older", 1), ("newer", 2**32)):
        (tmp_path / name).write_text("edited")
        os.utime(tmp_path / name, (time, time))

    site.client().wait(site.client().resubmit(job), timeout=30)

    assert contents(tmp_path) == {"gone": "stored", "older": "stored", "newer": "edited"}


def test_members_and_replicas_get_a_folder_each_and_their_copies_go(site, tmp_path):
    script = "echo $GIM_ARRAY_INDEX.$GIM_REPLICA_INDEX > id; pwd > where"
    job = finished(site, script, keep=["id", "where"], array="0-1", replicas=2)

    site.out("download", job.id, tmp_path)

    got = contents(tmp_path)
    assert {path: text for path, text in got.items() if path.endswith("id")} == {
        f"{job.id}_{member}/replica-{replica}/id": f"{member}.{replica}"
        for member in "01"
        for replica in "01"
    }
    wait_until(lambda: not any(Path(got[path]).exists() for path in got if path.endswith("where")))


def test_files_past_the_limit_fail_the_job_and_stay_on_the_node(site):
    job = finished(site, "head -c 9M /dev/zero > model.pt", keep=".", retries=1)

    assert job.state == Workload.FAILED
    assert "'model.pt' (9" in job.reason
    folder = job.reason.split("they are in ")[1].split()[0]
    assert (site.folder / folder / "model.pt").stat().st_size == 9 * 2**20
    assert_one_line_error(site.gim("download", job.id, "x"), "finished and stored no files")


@pytest.mark.slow
def test_a_job_with_no_folder_on_the_node_is_collected_after_its_agent_restarts(site, tmp_path):
    (gone := tmp_path / "gone").mkdir()
    script = f"echo kept > result; cd {tmp_path}; touch began; until [ -e go ]; do sleep 0.02; done"
    flags = ["--hold", "--node", "a", "--keep", "result", "--", "sh", "-c", script]
    job = site.gim("submit", *flags, cwd=gone).stdout.strip()
    gone.rmdir()
    site.client().release(job)
    wait_until((tmp_path / "began").exists)

    site.agents["a"].crash()
    (tmp_path / "go").touch()
    site.agents["a"] = site.agent("a")

    assert site.client().wait(job, timeout=30).state == Workload.SUCCEEDED
    site.out("download", job, tmp_path / "got")
    assert contents(tmp_path / "got") == {"result": "kept"}


def test_a_warning_shows_the_control_characters_in_a_job_s_folder_as_text(site, tmp_path):
    (folder := tmp_path / "\x1b[2J").mkdir()
    script = '[ -e out ] && rm -r "$PWD" || touch out; exit 1'
    again = site.client().resubmit(finished(site, script, keep="out", working_dir=folder))
    site.client().wait(again, timeout=30)

    assert r"/\x1b[2J, is gone" in site.gim("download", again.id, tmp_path / "got").stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another account's folder")
def test_another_account_s_folder_in_the_place_of_the_job_s_is_not_stored(site):
    script = 'rm -r "$PWD"; mkdir "$PWD"; echo planted > "$PWD/out"; chown 65534 "$PWD"'

    job = finished(site, script, keep="out")

    assert (job.state, [kept.tree_id for kept in job.kept]) == (Workload.FAILED, [""])
    assert "is gone" in job.reason
