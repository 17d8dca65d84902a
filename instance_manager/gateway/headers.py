"""Which headers pass through the gateway. They stay bytes, so that nothing is re-encoded."""

import re
from collections.abc import Sequence
from typing import Final

RawHeaders = Sequence[tuple[bytes, bytes]]

# The gateway frames each message itself, so it also writes Content-Length itself.
_HOP_BY_HOP: Final = frozenset(
    b"connection content-length keep-alive proxy-authenticate proxy-authorization "
    b"proxy-connection te trailer transfer-encoding upgrade".split()
)
_NOT_FOR_REPLICAS: Final = _HOP_BY_HOP | frozenset(
    b"authorization x-api-key expect forwarded host x-real-ip".split()
)
# A public service's caller may send a token where the gateway does not look for one, as OpenAI's
# browser client does in a WebSocket's subprotocol.
_ANY_TOKEN: Final = re.compile(rb"gim_[\w-]{43}(?![\w-])|gim-job\.\w+\.[0-9a-f]{64}\.")


def secret_in(headers: RawHeaders) -> bytes:
    """The caller's token, or nothing. Anthropic's clients send theirs as X-Api-Key."""
    secret = b""
    for name, value in headers:
        name = name.lower()
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            return value[7:].strip()
        if name == b"x-api-key":
            secret = value
    return secret


def _without_named(headers: RawHeaders) -> RawHeaders:
    """Leave out the headers that Connection declares to be for this hop alone."""
    named = [
        word.strip()
        for name, value in headers
        if name.lower() == b"connection"
        for word in value.lower().split(b",")
    ]
    return [header for header in headers if header[0].lower() not in named] if named else headers


def for_replica(headers: RawHeaders, secret: bytes) -> bytes:
    """The request's header lines that a replica may see."""
    lines = []
    for name, value in _without_named(headers):
        # WSGI and CGI read an underscore as a hyphen.
        key = name.lower().replace(b"_", b"-")
        if key in _NOT_FOR_REPLICAS or key.startswith(b"x-forwarded-"):
            continue
        if not (secret and secret in value) and not _ANY_TOKEN.search(value):
            lines.append(b"%b: %b\r\n" % (name, value))
    return b"".join(lines)


def for_caller(headers: RawHeaders) -> bytes:
    """The reply's header lines that the caller may see."""
    passed = [each for each in _without_named(headers) if each[0].lower() not in _HOP_BY_HOP]
    return b"".join([b"%b: %b\r\n" % header for header in passed])


def as_sent(text: str) -> bytes:
    """The bytes from which aiohttp decoded this part of a message."""
    return text.encode("utf-8", "surrogateescape")


def chunk(data: bytes) -> bytes:
    """Frame data for chunked encoding. Empty data makes the last chunk."""
    return b"%x\r\n%b\r\n" % (len(data), data)
