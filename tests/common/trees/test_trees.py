import os
import random
import stat
from contextlib import closing

import pytest

from instance_manager.common.errors import InvalidInput
from instance_manager.common.trees.chunking import MAX_CHUNK_BYTES, plan_chunks, read_chunk
from instance_manager.common.trees.folders import RootFolder
from instance_manager.common.trees.scanning import FileInfo, scan
from instance_manager.common.trees.unpacking import Unpacker
from instance_manager.v1.files_pb2 import Chunk

Entry = Chunk.Entry


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    return folder


@pytest.fixture
def target(tmp_path):
    (folder := tmp_path / "target").mkdir()
    return folder


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "secret").write_text("untouched")
    yield folder
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"secret": "untouched"}


def chunks_of(folder, top=b"", with_times=False):
    with closing(RootFolder(folder)) as root:
        plans = list(plan_chunks(scan(root, top)))
        return [read_chunk(root, plan, with_times) for plan in plans]


def unpack(chunks, folder, is_empty=False, is_wanted=None):
    with closing(RootFolder(folder)) as root, closing(Unpacker(root, is_empty)) as unpacker:
        for chunk in chunks:
            unpacker.add(chunk, is_wanted)
        unpacker.finish()


def forged(*entries):
    return [Chunk(entries=entries).SerializeToString()]


def content_of(folder):
    def describe(path):
        if path.is_symlink():
            return path.readlink()
        return stat.S_IMODE(path.stat().st_mode), path.is_dir() or path.read_bytes()

    return {path.relative_to(folder): describe(path) for path in folder.rglob("*")}


@pytest.mark.parametrize("is_empty", [False, True])
def test_a_folder_comes_back_with_its_modes_links_and_empty_folders(source, target, is_empty):
    (source / "empty").mkdir(0o750)
    (source / "a/b").mkdir(parents=True)
    (source / "a/b/large").write_bytes(random.Random(0).randbytes(4 * 2**20 + 1))
    (source / "a/b").chmod(0o555)
    (source / "a.sh").touch(0o755)
    (source / os.fsdecode(b"caf\xe9\n")).write_text("any name")
    (source / "dangling").symlink_to("/no/where")
    chunks = chunks_of(source)

    unpack(chunks, target, is_empty)
    unpack(chunks, target)

    assert content_of(target) == content_of(source)
    assert max(map(len, chunks)) <= MAX_CHUNK_BYTES


def test_times_are_kept_only_if_asked_for(source, target):
    (file := source / "file").touch()
    before = chunks_of(source)
    os.utime(file, (1e9, 1e9))
    assert chunks_of(source) == before

    unpack(chunks_of(source, with_times=True), target)
    assert (target / "file").stat().st_mtime == 1e9


@pytest.mark.parametrize("seed", range(5))
def test_a_change_to_one_file_leaves_nearly_all_chunks_as_they_were(seed):
    def planned(files):
        return {tuple(plan.files) for plan in plan_chunks(files)}

    rng = random.Random(seed)
    files = [FileInfo(b"%05d.py" % n, Entry.FILE, 0, rng.randrange(40_000), 0) for n in range(2000)]
    at = rng.randrange(len(files))
    for replacement in ([], [files[at]._replace(size=50_000)]):
        assert len(planned(files[:at] + replacement + files[at + 1 :]) - planned(files)) <= 3
    assert len(planned(files)) < len(files) / 5


def test_reading_follows_no_link_and_opens_no_pipe(source, outside):
    (source / "link").symlink_to(outside)
    os.mkfifo(source / "pipe")
    [chunk] = chunks_of(source)
    assert [(e.path, e.kind) for e in Chunk.FromString(chunk).entries] == [(b"link", Entry.LINK)]
    with pytest.raises(InvalidInput, match="links are not followed"):
        chunks_of(source, b"link/secret")


@pytest.mark.parametrize("swap", ["link", "pipe", "shorter"])
def test_a_file_that_is_swapped_after_the_scan_is_not_read(source, outside, swap):
    (file := source / "file").write_text("nine long")
    with closing(RootFolder(source)) as root:
        [plan] = plan_chunks(scan(root))
        file.unlink()
        {
            "link": lambda: file.symlink_to(outside / "secret"),
            "pipe": lambda: os.mkfifo(file),
            "shorter": file.touch,
        }[swap]()
        with pytest.raises(InvalidInput, match="'file'"):
            read_chunk(root, plan, False)


@pytest.mark.parametrize("path", [b"../outside/x", b"a/../../outside/x", b"/x", b"", b".", b"a\0"])
@pytest.mark.parametrize("kind", Entry.Kind.values())
def test_a_path_that_leaves_the_folder_is_refused(target, outside, path, kind):
    with pytest.raises(InvalidInput, match="not a plain path"):
        unpack(forged(Entry(path=path, kind=kind, data=b"x")), target)


@pytest.mark.parametrize(
    "entry", [Entry(path=b"link/secret"), Entry(path=b"link", kind=Entry.FOLDER)]
)
def test_nothing_is_written_beneath_a_link(target, outside, entry):
    with pytest.raises(InvalidInput, match="links are not followed"):
        unpack(forged(Entry(path=b"link", kind=Entry.LINK, data=bytes(outside)), entry), target)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_link_is_replaced_and_not_written_through(target, outside, link, is_empty):
    link(outside / "secret", target / "file")
    unpack(forged(Entry(path=b"file", data=b"new", mode=0o6755)), target, is_empty)
    assert list(content_of(target).values()) == [(0o755, b"new")]


@pytest.mark.parametrize(
    "rest", [[], [Entry(path=b"file", offset=2**40)], [Entry(path=b"other", offset=1)]]
)
def test_an_unfinished_file_leaves_the_old_one_and_no_draft(target, rest):
    (target / "file").write_text("old")
    with pytest.raises(InvalidInput, match=r"middle|out of order"):
        unpack(forged(Entry(path=b"file", data=b"x", continued=True), *rest), target)
    assert {path.name: path.read_text() for path in target.iterdir()} == {"file": "old"}


def test_an_unwanted_file_is_passed_over(source, target):
    (source / "large").write_bytes(bytes(3 * 2**20))
    (source / "small").touch()
    unpack(chunks_of(source), target, is_wanted=lambda entry: entry.path == b"small")
    assert [path.name for path in target.iterdir()] == ["small"]
