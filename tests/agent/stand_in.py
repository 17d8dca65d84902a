"""GPUs that the real NVML binding can read, with no hardware.

    driver = StandIn(tmp_path, cards=2)
    subprocess.Popen(["gim", "agent", ...], env=os.environ | driver.variables)
    driver.set(0, processes={pid: 4 * GIB})
    driver.set(0, utilization=90, process_utilization={pid: 60})  # The card's, and a share's.
    driver.set(1, all=LOST)
    driver.set_driver(all=HANG)

A card's keys are those of stand_in.c. None takes a key away, which makes it "not supported". An
entry of `xids` is a number, or a tuple of that, a GPU instance and a compute instance.
"""

import fcntl
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from instance_manager.common.units import GIB

NO_PERMISSION, DRIVER_NOT_LOADED, LOST, UNKNOWN_ERROR = "!4", "!9", "!15", "!999"
HANG, EXIT = "hang", "exit"
UNKNOWN_MEMORY = 2**64 - 1
NO_INSTANCE = 2**32 - 1
PROHIBITED, EXCLUSIVE_PROCESS = 2, 3

_built = []


def _library_folder(folder):
    """Built once for each test process, in the folder of the first test that asks."""
    if not _built or not _built[-1].exists():
        if not (compiler := shutil.which("cc")):
            pytest.skip("the stand-in for NVML needs a C compiler")
        library = folder / "libnvidia-ml.so.1"
        source = Path(__file__).with_suffix(".c")
        subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
        (folder / "libcuda.so.1").symlink_to(library)
        _built.append(library)
    return _built[-1].parent


def new_card(index=0, **fields):
    return {
        "uuid": f"GPU-{uuid.uuid4()}",
        "name": "NVIDIA H100 80GB HBM3",
        "memory": 80 * GIB,
        "reserved": 0,
        "bus": index,
        "utilization": 0,
        "temperature": 30,
        "milliwatts": 70_500,
        "processes": {},
        "process_utilization": {},
        "ecc_errors": 0,
        "remap_failed": 0,
        "compute_mode": 0,
        "xids": [],
        **fields,
    }


def new_slice(memory, **fields):
    return {"uuid": f"MIG-{uuid.uuid4()}", "name": "NVIDIA H100 MIG", "memory": memory, **fields}


class StandIn:
    def __init__(self, folder, cards=2):
        self.cards = [new_card(index) for index in range(cards)]
        self._driver = {}
        self._state = Path(folder) / "stand-in-state"
        self.variables = {
            "LD_LIBRARY_PATH": str(_library_folder(Path(folder))),
            "STAND_IN_STATE": str(self._state),
        }
        self._write()

    @property
    def uuids(self):
        return [card["uuid"] for card in self.cards]

    def set(self, index, **fields):
        self.cards[index] |= fields
        self._write()

    def set_driver(self, **fields):
        self._driver |= fields
        self._write()

    def is_open(self, index):
        """Whether some process holds the card, which would make a reset fail."""
        with Path(f"{self._state}.{index}").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _write(self):
        devices = [{"count": len(self.cards), **self._driver}, *map(dict, self.cards)]
        for card in devices[1:]:
            if isinstance(xids := card["xids"], list):
                events = (
                    x if isinstance(x, tuple) else (x, NO_INSTANCE, NO_INSTANCE) for x in xids
                )
                card["xids"] = [number for event in events for number in event]
            if (slices := card.get("slices")) is not None:
                card["slices"] = list(range(len(devices), len(devices) + len(slices)))
                devices += slices
        lines = [
            f"{number} {key} {_words(value)}\n"
            for number, device in enumerate(devices)
            for key, value in device.items()
            if value is not None
        ]
        draft = self._state.with_suffix(".draft")
        draft.write_text("".join(lines), errors="surrogateescape")
        draft.replace(self._state)


def _words(value):
    if isinstance(value, dict):
        value = [number for pair in value.items() for number in pair]
    return " ".join(map(str, value)) if isinstance(value, list) else value
