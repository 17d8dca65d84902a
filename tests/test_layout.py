"""The rules that keep the code easy to find one's way in."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import gim_storage
import instance_manager

MAX_MODULES = 20


@pytest.fixture(scope="module")
def sources():
    return {
        path: ast.parse(path.read_text(encoding="utf-8"))
        for package in (instance_manager, gim_storage)
        for path in sorted(Path(package.__file__).parent.rglob("*.py"))
        if path.parent.name != "v1"
    }


@pytest.fixture
def classes(sources):
    return [
        (path, node)
        for path, tree in sources.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]


def test_no_folder_has_too_many_modules(sources):
    counts = Counter(path.parent for path in sources if path.name != "__init__.py")
    assert {folder.name: count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_one_name_means_one_class(classes):
    files = defaultdict(list)
    for path, node in classes:
        files[node.name].append(path.name)
    assert {name: where for name, where in files.items() if len(where) > 1} == {}


def test_every_class_that_other_modules_may_use_has_a_docstring(classes):
    assert [f"{path.name}: {n.name}" for path, n in classes if not ast.get_docstring(n)] == []


def test_no_package_imports_the_private_names_of_another(sources):
    reaches = [
        f"{path.name}: {node.module}.{alias.name}"
        for path, tree in sources.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("instance_", "gim_"))
        for alias in node.names
        if not _may_import(path, f"{node.module}.{alias.name}")
    ]
    assert reaches == []


def _may_import(path, name):
    """A name with an underscore in front belongs to the module or folder that holds it."""
    owner, is_private, _ = name.partition("._")
    return not is_private or f"/{owner.replace('.', '/')}/" in path.as_posix()
