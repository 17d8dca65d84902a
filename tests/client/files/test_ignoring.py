import contextlib
import os
import subprocess

import pytest

from instance_manager.client.files.ignoring import IgnoreRules
from instance_manager.common.errors import InvalidInput
from instance_manager.common.trees.folders import RootFolder
from instance_manager.common.trees.scanning import scan
from instance_manager.v1.files_pb2 import Chunk


def write(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def uploaded(top):
    with contextlib.closing(RootFolder(top)) as root:
        found = scan(root, b"", IgnoreRules(top).is_ignored)
        return {os.fsdecode(file.path) for file in found if file.kind != Chunk.Entry.FOLDER}


def git(folder, *words):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(["git", *words], cwd=folder, env=env, capture_output=True, check=True)


NAMES = ("a.log", "keep.log", "x1", "xa", "build", "#h", "!b", "sp ", "é.txt", "new\nline", "[a")
FOLDERS = ("", "out/", "out/deep/", "src/", "src/out/", "src/lib/", "src/lib/build.d/", "doc/a/b/")


@pytest.mark.programs("git")
@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("*.log\n!keep.log\n", "keep.log\n!/a.log"),
        ("*.log\nout/\n!out/keep.log\n", "!lib\n!out/"),
        ("/out\nbuild/\nsrc/lib/x?\n", "/build\nlib/*.log"),
        ("*\n!*/\n!*.log\n", "!x*"),
        ("out/**\n!out/deep\n**/lib/**/xa\ndoc/**/b/\n", "**/x1\n"),
        ("src/*\n!src/lib\n/doc/*/\n", "!*.log"),
        ("#h\n\\!b\nsp\\ \nx1   \n [a\n", "\\#h\nsp \n[a\nxa\\\n!\n/\n"),
        ("x[[:digit:]]\n?.txt\nnew?line\n", "x[!0-9]\n??.txt\n[z-a]"),
        ("x[!z-a]\n[[:punct:]]b\nsrc[/]xa\n**\\/build", "[[]a\nx[a&&b]\n[]#]h\nlib[!a]x1"),
        ("\ufeff*.log\r\n\r\nout/ \r\n", "**\n!**/\n!b*"),
    ],
)
def test_an_upload_holds_what_git_would_add(tmp_path, outer, inner):
    git(tmp_path, "init", "-q", "--template=")
    write(tmp_path, {folder + name: "" for folder in FOLDERS for name in NAMES})
    write(tmp_path, {".gitignore": outer, "src/.gitignore": inner, ".git/info/exclude": "out/xa"})
    for top in (tmp_path, tmp_path / "src"):
        listed = git(top, "ls-files", "-z", "--others", "--exclude-standard").stdout
        assert uploaded(top) == set(os.fsdecode(listed).split("\0")) - {""}


@pytest.mark.programs("git")
def test_tracked_files_that_only_gitignore_leaves_out_are_named(tmp_path):
    names = ["a.bin", "back.bin", "gone.bin", "not.bin", "big/x", "docs/y.bin", "s/t/b.bin", "s/c"]
    write(tmp_path, dict.fromkeys(names, "") | {".gitignore": "*.bin\nbig/"})
    git(tmp_path, "init", "-q", "--template=")
    git(tmp_path, "add", "-f", ".")
    write(tmp_path, {".gimignore": "!back.bin\nnot.bin\ndocs/", "untracked.bin": ""})
    (tmp_path / "gone.bin").unlink()

    def named(top):
        with contextlib.closing(RootFolder(top)) as root:
            list(scan(root, b"", (rules := IgnoreRules(top)).is_ignored))
        return rules.tracked_but_left_out()

    assert named(tmp_path) == [b"a.bin", b"big/x", b"s/t/b.bin"]
    assert named(tmp_path / "s") == [b"t/b.bin"]
    assert named(tmp_path / "big") == []


def test_gimignore_overrides_any_gitignore(tmp_path):
    write(tmp_path, dict.fromkeys(["a.bin", "b.bin", "s/a.txt", "big/x", "big/y", "big/z/x"], ""))
    rules = {".gitignore": "*.bin\nbig/", "s/.gitignore": "!a.txt"}
    write(tmp_path, rules | {".gimignore": ".g*\n!a.bin\n*.txt\n!big/x"})
    assert uploaded(tmp_path) == {"a.bin", "big/x"}


def test_an_ignored_folder_is_uploaded_when_it_is_the_one_named(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*", "dist/app": ""})
    assert uploaded(tmp_path / "dist") == {"app"}


def test_rules_stop_at_the_edge_of_a_repository(tmp_path):
    write(tmp_path, {".gitignore": "*.c", "a.c": "", "plain/b.c": "", "sub/c.c": "", "sub/d": ""})
    write(tmp_path, {"sub/.git": "gitdir: ../g/w\n", "g/w/commondir": "..", "g/info/exclude": "d"})
    assert {name for name in uploaded(tmp_path) if name.endswith(".c")} == {"sub/c.c"}
    assert uploaded(tmp_path / "sub") == {"c.c"}
    assert uploaded(tmp_path / "plain") == {"b.c"}


def test_an_ignore_file_in_utf16_is_refused_rather_than_passed_over(tmp_path):
    write(tmp_path, {".gitignore": ".env\r\n".encode("utf-16"), ".env": ""})
    with pytest.raises(InvalidInput, match=r"\.gitignore' is UTF-16 .* save it as UTF-8"):
        uploaded(tmp_path)


def test_patterns_that_could_backtrack_without_end_are_answered(tmp_path):
    name, deep = "a" * 100, "a/" * 40 + "a"
    lines = ["*a" * 20 + "*b", "*" * 40 + "b", "**/a/" * 20 + "b", " " * 100_000 + "b"]
    write(tmp_path, {".gitignore": "\n".join(lines), name: "", f"{name}b": "", deep: ""})
    assert uploaded(tmp_path) == {".gitignore", name, deep}
