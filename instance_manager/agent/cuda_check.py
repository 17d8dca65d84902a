"""A program that prints the UUID of each device that CUDA shows it. It creates no context."""

import ctypes
import sys
import uuid


def _visible_devices() -> list[uuid.UUID]:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            raise OSError(f"{name} failed with CUDA error {code}")

    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    found = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        # The first version of this call gives a MIG slice its card's UUID.
        call("cuDeviceGetUuid_v2", raw, device)
        found.append(uuid.UUID(bytes=raw.raw))
    return found


if __name__ == "__main__":
    try:
        print(*_visible_devices())
    except (OSError, AttributeError) as error:
        print(error)
        sys.exit(1)
