"""Tests that need a program which a developer may not have."""

import os
import shutil

import pytest


def require_programs(*names):
    """Skip the test if one is missing. CI installs them all, so there it fails instead."""
    if missing := [name for name in names if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs {', '.join(missing)} on PATH"
        )
