"""What a tool needs besides this checkout, and how to get it."""

import importlib.util
import shutil

# The Debian packages that are not named after their program.
PACKAGES = {"etcd": "etcd-server", "busybox": "busybox-static"}


class Missing(SystemExit):
    """Says how to get something. A benchmark skips the rows that need it, and other tools exit."""


def need_programs(*programs: str) -> None:
    if absent := [PACKAGES.get(name, name) for name in programs if not shutil.which(name)]:
        raise Missing(f"Install the package{'s' * (len(absent) > 1)} {', '.join(absent)}.")


def need_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise Missing("Install Ray with `pip install --group ray`.")
