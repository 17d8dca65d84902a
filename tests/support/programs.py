"""Tests that need a program which a developer may not have."""

import os
import shutil

import pytest

_PATH = os.environ["PATH"]
_PATH_WITHOUT_APPTAINER = ":".join(
    folder
    for folder in _PATH.split(":")
    if folder in os.defpath.split(":") or not shutil.which("apptainer", path=folder)
)


def show_apptainer(is_wanted):
    """An agent that finds Apptainer runs a trial container, which most tests should not pay for."""
    os.environ["PATH"] = _PATH if is_wanted else _PATH_WITHOUT_APPTAINER


def require_programs(*names):
    """Skip the test if one is missing. CI installs them all, so there it fails instead."""
    if missing := [name for name in names if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs {', '.join(missing)} on PATH"
        )
