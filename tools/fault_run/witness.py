"""The job. It trusts nothing of gim's: the kernel's file locks say whether it has its GPUs alone.

Run as `python witness.py FOLDER SECONDS [SHA256]`. It adds lines to FOLDER/ledger, each with what
happened, the job's name, its attempt and the time. Given a hash, it checks its uploaded file `data`
against that, and writes the data backwards to `out`.
"""

import fcntl
import hashlib
import os
import signal
import sys
import time
from pathlib import Path

# Told to stop, it keeps its GPUs this long, so that a successor which starts too early is caught.
LINGER_SECONDS = 3.0


def note(folder, what, name=""):
    job, attempt = name or os.environ["GIM_WORKLOAD_NAME"], os.environ["GIM_ATTEMPT_ID"]
    ledger = os.open(f"{folder}/ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(ledger, f"{what} {job} {attempt} {time.time()}\n".encode())


def lock_gpus(folder):
    for uuid in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        try:
            fcntl.flock(os.open(f"{folder}/{uuid}", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note(folder, "shared")


def linger(*_):
    time.sleep(LINGER_SECONDS)
    sys.exit(143)


def main(folder, seconds, sha256=""):
    signal.signal(signal.SIGTERM, linger)
    try:
        os.open(f"{folder}/attempt-{os.environ['GIM_ATTEMPT_ID']}", os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        note(folder, "repeated")
    lock_gpus(folder)
    note(folder, "started")
    if sha256:
        data = Path("data").read_bytes()
        if hashlib.sha256(data).hexdigest() != sha256:
            note(folder, "misfed")
        Path("out").write_bytes(data[::-1])
    time.sleep(float(seconds))
    note(folder, "finished")


if __name__ == "__main__":
    main(*sys.argv[1:])
