"""Waiting on a condition."""

import os
import time

# Time limits are this many times as long in an emulated guest, where looking often is costly too.
PATIENCE = int(os.environ.get("GIM_TEST_PATIENCE", "1"))


def wait_until(check, timeout=30, pause=0.005):
    """Return the first true result of `check`. A long wait looks less often, as looks cost CPU."""
    timeout *= PATIENCE
    pause = max(pause, 0.01 * (PATIENCE - 1))
    began = time.monotonic()
    while not (result := check()):
        if (waited := time.monotonic() - began) > timeout:
            raise TimeoutError(f"{check} was still false after {timeout} s")
        time.sleep(max(pause, min(waited / 10, 0.05)))
    return result
