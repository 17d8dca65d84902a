"""The gateway's certificate, which is read again when its files change."""

import contextlib
import functools
import ssl
from pathlib import Path
from typing import Any

from instance_manager import InvalidInput


def tls_context(certificate: Path, key: Path) -> ssl.SSLContext:
    """Each connection gets the latest valid pair, so a renewal needs no restart."""

    @functools.lru_cache(1)
    def load(*_modified: int) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key, password="")
        return context

    try:
        latest = first = load()
    except OSError:
        raise InvalidInput(
            f"{certificate} and {key} are not a readable PEM certificate and its unencrypted key"
        ) from None

    def choose(connection: Any, *_: object) -> None:
        nonlocal latest
        with contextlib.suppress(OSError):  # A renewal may have written only one file so far.
            latest = load(certificate.stat().st_mtime_ns, key.stat().st_mtime_ns)
        connection.context = latest

    first.sni_callback = choose
    return first
