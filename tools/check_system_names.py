"""Fail if the source uses a name of a system module that this Python lacks.

conda-forge builds Python against old headers, so it has fewer calls and constants than others.
"""

import ast
import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODULES = {"errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "termios"}


def missing_names(path: Path) -> list[str]:
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    return [
        f"{path.relative_to(ROOT)}:{node.lineno}: {node.value.id}.{node.attr}"
        for node in nodes
        if isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and node.value.id in MODULES & imported
        and not hasattr(importlib.import_module(node.value.id), node.attr)
    ]


if __name__ == "__main__":
    sources = (
        path for top in ("instance_manager", "storage") for path in (ROOT / top).rglob("*.py")
    )
    sys.exit("\n".join(line for path in sources for line in missing_names(path)) or None)
