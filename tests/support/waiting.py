"""Waiting on a condition."""

import time


def wait_until(check, timeout=30, pause=0.005):
    """Return the first true result of `check`."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{check} was still false after {timeout} s")
        time.sleep(pause)
    return result
