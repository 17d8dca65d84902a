"""A path that names a huge file or a device is refused, and not read to its end."""

from pathlib import Path

import pytest

from gim_storage import UnusableStore, open_storage
from instance_manager import InvalidInput
from instance_manager.common.credentials import load_credentials
from instance_manager.server.auth.tls import TlsFiles, read_identity
from instance_manager.slurm import hostlist

READERS = {
    "a node list": hostlist.read,
    "credentials": load_credentials,
    "a certificate": lambda path: read_identity(TlsFiles(certificate=path, key=path), Path()),
    "a password": lambda path: open_storage(f"redis://127.0.0.1:1?password_file={path}"),
}


@pytest.mark.parametrize("kind", READERS)
def test_a_file_that_should_be_small_is_refused_if_it_is_huge(tmp_path, kind):
    with (path := tmp_path / "huge").open("wb") as file:
        file.truncate(2**23)

    with pytest.raises((InvalidInput, UnusableStore), match=r"(over|up to) \d MiB"):
        READERS[kind](str(path))
