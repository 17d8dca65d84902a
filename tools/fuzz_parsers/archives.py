"""Trees, ignore files, backups, and images' descriptions. Apptainer unpacks their layers."""

import asyncio
import hashlib
import json
import os
import re
import shutil
import struct
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from gim_storage import StorageError, open_storage
from gim_storage._packing import pack
from gim_storage.backup import restore_backup, write_backup
from instance_manager.agent.containers.image_config import read_config
from instance_manager.agent.images.download import find_manifest
from instance_manager.client.files.patterns import IgnoreFile
from instance_manager.common.errors import GimError, InvalidInput
from instance_manager.common.images.reference import is_digest
from instance_manager.common.trees.folders import RootFolder
from instance_manager.common.trees.unpacking import DRAFT_PREFIX, Unpacker
from instance_manager.v1.files_pb2 import Chunk
from tools.fuzz_parsers.engine import Parser, as_bytes, as_text

# An entry on each line: its kind, path, data, mode, offset, time, and whether it is continued.
_TREES = (
    "FOLDER a - 365\nFILE a/b hello 3565 0 5\nLINK a/c b\nFILE d one 420 0 0 1\nFILE d two 420 3",
    "LINK up ../outside\nLINK all /outside 0 0 5\nFILE up-file new 420\nFOLDER upper - 0",
    "FILE to-file new 420\nLINK to-folder ../outside/file\nFILE to-file again 256",
)
# No path or link climbs further than this, so even a faulty unpacker stays in the fuzzer's folder.
_DEPTH = 4
_INSIDE = Path("top", *["deeper"] * _DEPTH, "inside")
_PATHS = ("a", "b.log", "ab c", "#x", "!y", "é", "a" * 60, "build/", "build/a", "src/", "src/a/")
_PATHS += ("src/a/b.log", "src/build/", "src/b.py", "A", "-", "[", "a\\", "1")
_IGNORE_FILES = (
    "*.log\n!src/**/b.log\n/build/\n# a comment\n\\#x\n\\!y",
    "src/**\n!*.py\n**/a\nab\\ c  \n[!a-z]\n*a*b",
    "[[:digit:]A]\n?\n!/a\nsrc/*/\r\n**/build",
)
_BLOB = {"digest": f"sha256:{'0' * 64}", "size": 1}
_CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
_MANIFEST = json.dumps({"config": _BLOB | {"mediaType": _CONFIG_TYPE}, "layers": [_BLOB]})
_OTHER_PLATFORM = {"platform": {"os": "linux", "architecture": "z80"}}
_INDEX = json.dumps({"manifests": [_BLOB | _OTHER_PLATFORM, _BLOB | {"size": 2}]})


def _entry(line):
    kind, path, data, *numbers = [*as_bytes(line).split(b" "), b"", b""]
    own = os.fsencode(_INSIDE.parent.absolute())
    path, data = (own + each if each.startswith(b"/") else each for each in (path, data))
    try:
        names = ("mode", "offset", "modified_ns", "continued")
        fields = dict(zip(names, map(int, filter(None, numbers)), strict=False))
        return Chunk.Entry(kind=as_text(kind), path=path, data=data, **fields)
    except (ValueError, OverflowError):
        return Chunk.Entry(kind=9, path=path, data=data)


def _outside():
    """All that is around the folder, as far as a change would show."""
    found = {}
    for folder, folders, files in os.walk("top"):
        folders[:] = [name for name in folders if Path(folder, name) != _INSIDE]
        for path in (Path(folder, name) for name in folders + files):
            status = path.lstat()
            found[path] = status.st_mode, status.st_size, status.st_mtime_ns, status.st_nlink
    return found


def _unpack(text):
    if text.count("..") > _DEPTH:
        raise InvalidInput("that could climb out of the fuzzer's folder")
    _INSIDE.mkdir(parents=True)
    (outside := _INSIDE.parent / "outside").mkdir(exist_ok=True)
    (outside / "file").write_text("as it was")
    (_INSIDE / "to-folder").symlink_to("../outside")
    (_INSIDE / "to-file").symlink_to("../outside/file")
    entries = list(map(_entry, text.split("\n")))
    before = _outside(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    try:
        with (
            closing(RootFolder(_INSIDE)) as root,
            closing(Unpacker(root, len(text) % 2)) as unpacker,
        ):
            for entry in entries:
                unpacker.add(Chunk(entries=[entry]).SerializeToString())
            unpacker.finish()
    except OSError as error:  # Only the unpacker's own count as a refusal.
        raise InvalidInput(error.strerror) from None
    else:
        if (last := entries[-1]).kind == last.FILE and not os.geteuid():
            assert (_INSIDE / os.fsdecode(last.path)).read_bytes()[last.offset :] == last.data
    finally:
        after = _outside(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        names = _remove(_INSIDE)
        assert after == before, "something outside the folder has changed"
        assert DRAFT_PREFIX not in names, "a draft was left"


def _remove(folder):
    """Returns the names that it held. Python's own functions recurse, and trees can be deep."""
    script = 'chmod -R u+rwx "$0"; find "$0" -delete -printf "%f\\n"'
    return subprocess.check_output(["sh", "-c", script, folder])


def _ignored(text):
    (file := Path(".gitignore")).write_bytes(as_bytes(text))
    patterns, ignored = IgnoreFile(file), set()
    for path in _PATHS:
        parts = path.removesuffix("/").split("/")
        steps = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
        if any(patterns.verdict(as_bytes(step), step != path) for step in steps):
            ignored.add(path.removesuffix("/"))
    return ignored


def _check_ignored(text, ignored):
    """Git ignores the same paths."""
    # Git reads `a**/b` in two ways, by its release, and unlike gim it ends no line at a lone CR.
    if len(text) > 200 or re.search(r"[^/*\n]\*\*|\r(?!\n)", text) or not shutil.which("git"):
        return
    alone = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    if not Path(".git").exists():
        subprocess.run(["git", "init", "-q"], env=alone, check=True)
        for folder in (path for path in _PATHS if path.endswith("/")):
            Path(folder).mkdir()
    asked = "".join(f"{path.removesuffix('/')}\0" for path in _PATHS).encode()
    command = ["git", "check-ignore", "-z", "--stdin"]
    said = subprocess.run(command, input=asked, env=alone, capture_output=True).stdout
    assert ignored == set(said.decode().split("\0")[:-1])


def _backup_example():
    commit = pack([("table", "key", b"bytes"), ("table", "other", "text"), ("second", "key", "é")])
    return as_text(b"gim backup\n" + struct.pack(">IQQQ", 1, 9, 7, len(commit)) + commit)


def _restore(text):
    """The hash is made to fit, or no change would get past it."""
    data, store = as_bytes(text), open_storage("memory://")
    Path("backup").write_bytes(data + hashlib.sha256(data).digest())
    restore_backup("backup", store)
    return store


def _check_restored(_, store):
    """What was let in can be backed up and restored again."""
    Path("again").unlink(missing_ok=True)
    write_backup(store, "again")
    restore_backup("again", second := open_storage("memory://"))
    assert second._read(None)[0] == store._read(None)[0]


def _manifest(text):
    documents = [as_bytes(text)]

    async def fetch(digest):
        assert is_digest(digest)
        return documents.pop() if documents else _MANIFEST.encode()

    return asyncio.run(find_manifest(SimpleNamespace(manifest=fetch), _BLOB["digest"]))


def _check_manifest(_, manifest):
    """Digests become paths."""
    assert all(is_digest(digest) and size >= 0 for digest, size in manifest.blobs.items())


def sif_with(config):
    header, descriptor = struct.Struct("<32x10s46xqq"), struct.Struct("<4x?12xqq40x128s384x")
    described = descriptor.pack(
        True, header.size + descriptor.size, len(config), b"oci-config.json"
    )
    return header.pack(b"SIF_MAGIC", 1, header.size) + described + config


def _image_config(text):
    Path("a.sif").write_bytes(sif_with(as_bytes(text)))
    return read_config(Path("a.sif"))


def _check_image_config(_, config):
    """A process can be given all of it."""
    for word in (*config.command, *config.variables.values(), config.working_dir):
        assert b"\0" not in os.fsencode(word)


PARSERS = {
    "tree": Parser(_unpack, _TREES, longest=2**13),
    "ignore-file": Parser(_ignored, _IGNORE_FILES, _check_ignored, longest=2**14),
    "backup": Parser(_restore, (_backup_example(),), _check_restored, errors=(StorageError,)),
    "manifest": Parser(_manifest, (_MANIFEST, _INDEX), _check_manifest, errors=(GimError,)),
    "image-config": Parser(
        _image_config,
        ('{"Env": ["A=\\u0001"], "Entrypoint": ["sh"], "Cmd": null, "WorkingDir": "/a"}',),
        _check_image_config,
        errors=(GimError,),
    ),
}
