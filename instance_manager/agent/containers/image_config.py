"""Reading what an image says of itself: its command, variables and working folder.

Apptainer turns these into shell scripts, which lose the folder and evaluate the values. It also
keeps the original in the SIF file, and that is what gim goes by.
"""

import json
import struct
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from instance_manager.common.errors import GimError

# Of a SIF file's header: its magic word, how many descriptors it has, and where they start.
_HEADER: Final = struct.Struct("<32x10s46xqq")
# Of a descriptor: whether it is in use, and the offset, size and name of its object.
_DESCRIPTOR: Final = struct.Struct("<4x?12xqq40x128s384x")
_MAX_CONFIG_BYTES: Final = 2**20


class ImageConfig(NamedTuple):
    """The parts of an image's configuration that gim follows."""

    # ENTRYPOINT and then CMD.
    command: list[str]
    variables: dict[str, str]
    working_dir: str


def read_config(image_file: Path) -> ImageConfig:
    """Raises OSError if the file is damaged, and GimError if the image itself is at fault."""
    with image_file.open("rb") as file:
        try:
            text = _object_named(file, b"oci-config.json")
        except struct.error:
            raise OSError(f"{image_file.name} is not a whole SIF file") from None
    try:
        config = json.loads(text or b"{}")
        entry_point, arguments, variables = (
            _words(config.get(key) or []) for key in ("Entrypoint", "Cmd", "Env")
        )
        [folder] = _words([config.get("WorkingDir") or ""])
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise GimError("its image's configuration is over 1 MiB, or is malformed") from None
    entries = (entry.partition("=") for entry in variables)
    return ImageConfig(entry_point + arguments, {name: value for name, _, value in entries}, folder)


def _words(given: object) -> list[str]:
    """Raises ValueError or TypeError unless it is a list of what a process can be given."""
    if not isinstance(given, list) or b"\0" in "".join(given).encode():
        raise ValueError
    return given


def _object_named(file: BinaryIO, wanted: bytes) -> bytes:
    magic, count, start = _HEADER.unpack(file.read(_HEADER.size))
    if magic != b"SIF_MAGIC\0":
        raise struct.error
    file.seek(start)
    for _ in range(count):
        is_used, offset, size, name = _DESCRIPTOR.unpack(file.read(_DESCRIPTOR.size))
        if is_used and name.rstrip(b"\0") == wanted:
            file.seek(offset)
            return file.read(min(size, _MAX_CONFIG_BYTES))
    return b""
