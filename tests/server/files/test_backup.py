"""`gim backup` and `gim restore` with files, as an operator runs them."""

import contextlib
import shutil

import pytest

from tests.support.processes import Site
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def backed_up(tmp_path_factory):
    """A stopped site, whose one job had an upload, a kept file and a log."""
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"), forks=True)) as site:
        (code := site.folder / "code").mkdir()
        (code / "in").write_text("the input")
        server = site.up()
        site.out("run", "--upload", code, "--keep", "out", "--", "sh", "-c", "tee out <in")
        wait_until(lambda: list(site.data.glob("files/*/logs/*/*.last")))
        site.out("backup", "first", "--data-dir", site.data)
        server.crash()
        yield site


def objects(folder, kinds=("trees", "chunks", "logs")):
    return sorted(path for kind in kinds for path in folder.glob(f"*/{kind}/*/*"))


def test_a_restore_elsewhere_has_the_files_and_logs(backed_up, tmp_path):
    with contextlib.closing(Site(tmp_path, forks=True)) as site:
        site.out("restore", backed_up.folder / "first", "--data-dir", site.data)
        site.server()
        site.out("download", "1", "results")

        assert (tmp_path / "results/out").read_text() == "the input"
        assert len(objects(site.data / "files", ["trees"])) == 2
        assert objects(site.data / "files", ["logs"])


def test_a_later_backup_links_what_is_sound_in_the_last_one(backed_up, tmp_path):
    shutil.copytree(backed_up.folder / "first.files", tmp_path / "first.files")
    spoiled, *sound = objects(tmp_path / "first.files")
    spoiled.write_text("damaged")

    backed_up.out("backup", tmp_path / "second", "--data-dir", backed_up.data)

    mended, *linked = objects(tmp_path / "second.files")
    assert mended.read_bytes() == objects(backed_up.data / "files")[0].read_bytes()
    assert [path.stat().st_ino for path in linked] == [path.stat().st_ino for path in sound]


def test_missing_files_fail_a_backup_and_need_partial_to_restore(backed_up, tmp_path):
    shutil.copytree(backed_up.data / "files", store := tmp_path / "store")
    objects(store)[0].write_text("damaged")
    made = backed_up.gim("backup", tmp_path / "b", "--data-dir", backed_up.data, "--files", store)
    restore = ["restore", tmp_path / "b", "--data-dir", tmp_path / "new"]
    refused = backed_up.gim(*restore)

    assert (made.returncode, "lacks files of 1 workload (1)" in made.stderr) == (1, True)
    assert (refused.returncode, "--partial" in refused.stderr) == (1, True)
    backed_up.out(*restore, "--partial")
