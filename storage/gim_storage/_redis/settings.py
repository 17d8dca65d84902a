"""What a Redis URL says."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final
from urllib.parse import unquote

from gim_storage._errors import UnusableStore
from gim_storage._limits import FEED_BYTES, FEED_COMMITS
from gim_storage._urls import (
    COUNT,
    FEED_OPTIONS,
    REDIS_SCHEME,
    SECONDS,
    Option,
    parse_options,
    split_url,
)


@dataclass(frozen=True)
class Settings:
    """Where the Redis server is, how to log in to it, and the store's options."""

    addresses: list[tuple[str, int]]
    primary_name: str | None  # With Sentinel only.
    db: int
    tls: bool
    username: str | None
    password: str | None = field(repr=False)
    socket_path: str | None = None  # In place of the addresses.
    prefix: str = "gim"
    timeout: float = 5
    wait_replicas: int = 0
    wait_timeout: float = 1
    feed_commits: int = FEED_COMMITS
    feed_bytes: int = FEED_BYTES
    ssl_ca_certs: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    sentinel_username: str | None = None
    sentinel_password: str | None = field(default=None, repr=False)

    @property
    def server(self) -> str:
        """The server, as messages name it."""
        addresses = ", ".join(f"{host}:{port}" for host, port in self.addresses)
        if self.primary_name:
            return f"Redis {self.primary_name!r} (Sentinel at {addresses})"
        return f"Redis at {self.socket_path or addresses}"


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[\w.:-]{1,128}", text, re.ASCII):
        raise ValueError
    return text


def _readable_path(text: str) -> str:
    with Path(text).open("rb"):
        return text


def _secret_in_file(path: str) -> str:
    with Path(path).open(encoding="utf-8-sig") as file:
        secret = file.read(_MAX_SECRET_LENGTH + 1)
    if len(secret) > _MAX_SECRET_LENGTH:
        raise ValueError
    return secret.rstrip("\r\n")


_MAX_SECRET_LENGTH: Final = 2**20
_FILE: Final[Option] = (_readable_path, "the path of a readable file")
_SECRET_FILE: Final[Option] = (_secret_in_file, "the path of a readable text file of up to 1 MiB")
_OPTIONS: Final[dict[str, Option]] = {
    **FEED_OPTIONS,
    "prefix": (_prefix, "up to 128 letters, digits and the signs _ . : -"),
    "timeout": SECONDS,
    "wait_replicas": COUNT,
    "wait_timeout": SECONDS,
    "password_file": _SECRET_FILE,
}
_TLS_OPTIONS: Final = {"ssl_ca_certs": _FILE, "ssl_certfile": _FILE, "ssl_keyfile": _FILE}
_SENTINEL_OPTIONS: Final[dict[str, Option]] = {
    "sentinel_username": (str, "a name"),
    "sentinel_password_file": _SECRET_FILE,
}
_ADDRESS: Final = re.compile(
    r"(?:\[(?P<v6>[\w:.%]{2,63})\]|(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?))"
    r"(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)


def parse_settings(url: str) -> Settings:
    parts = split_url(url)
    scheme = REDIS_SCHEME.fullmatch(parts.scheme)
    if not scheme:
        raise UnusableStore(f"{parts.scheme}:// is not a Redis URL; write redis://HOST:PORT.")
    tls, sentinel, unix = bool(scheme["tls"]), bool(scheme["sentinel"]), parts.scheme == "unix"
    known = _OPTIONS | (_TLS_OPTIONS if tls else {}) | (_SENTINEL_OPTIONS if sentinel else {})
    options = parse_options(parts, known | ({"db": COUNT} if unix else {}))

    login, _, place = parts.location.rpartition("@")
    username, _, password = login.partition(":")
    if password and "password_file" in options:
        raise UnusableStore("The Redis URL has both a password and password_file; keep one.")
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise UnusableStore("The Redis URL has ssl_keyfile without ssl_certfile; give both.")
    addresses: list[tuple[str, int]]
    if unix:
        addresses, primary_name, db = [], None, options.pop("db", 0)
        options["socket_path"] = _socket_path(login, place)
    else:
        addresses, primary_name, db = _parse_place(place, sentinel)
    return Settings(
        addresses,
        primary_name,
        db,
        tls,
        username=unquote(username) or None,
        password=options.pop("password_file", unquote(password)) or None,
        sentinel_password=options.pop("sentinel_password_file", None),
        **options,
    )


def _socket_path(login: str, place: str) -> str:
    path = unquote(place)
    if login.startswith("/") or not path.startswith("/") or not path.isprintable():
        raise UnusableStore(
            "The socket's URL is malformed; write unix://[USER:PASSWORD@]/ABSOLUTE/PATH, "
            "with '@' in the path as %40."
        )
    return path


def _parse_place(place: str, sentinel: bool) -> tuple[list[tuple[str, int]], str | None, int]:
    """Split what follows the login into addresses, the primary's name and the database."""
    form = "HOST[:PORT],HOST[:PORT]/NAME[/DB]" if sentinel else "HOST[:PORT][/DB]"
    malformed = UnusableStore(f"The Redis URL is malformed; write [USER:PASSWORD@]{form}.")
    pattern = r"([^/]+)/([^/]+)" if sentinel else r"([^/,]+)()"
    match = re.fullmatch(pattern + r"(?:/(\d{1,9}))?/?", place)
    if not match:
        raise malformed
    addresses = []
    for text in match[1].split(","):
        address = _ADDRESS.fullmatch(text)
        if not address or int(address["port"] or 0) > 65535:
            raise malformed
        port = int(address["port"] or (26379 if sentinel else 6379))
        addresses.append((address["v6"] or address["host"], port))
    return addresses, unquote(match[2]) or None, int(match[3] or 0)
