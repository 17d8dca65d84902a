"""The gateway's own error replies, in the format of OpenAI's API."""

import json
from http import HTTPStatus
from typing import Final

# The codes are also the values of a metric's label.
_STATUSES: Final = {
    "bad_request": 400,
    "invalid_api_key": 401,
    "not_found": 404,
    "model_not_found": 404,
    "method_not_allowed": 405,
    "slow_caller": 408,
    "body_too_large": 413,
    "unsupported_encoding": 415,
    "caller_limit": 429,
    "headers_too_large": 431,
    "replica_failed": 502,
    "no_replica": 503,
    "overloaded": 503,
    "unavailable": 503,
}
_TYPES: Final = {401: "authentication_error", 429: "rate_limit_error"}
_EXTRA_HEADERS: Final = {
    401: {"WWW-Authenticate": "Bearer"},
    405: {"Allow": "GET, HEAD"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Refusal(Exception):
    """Ends a request with an error of the gateway's own."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = _STATUSES[code]

    def body(self) -> bytes:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return json.dumps({"error": error}).encode() + b"\n"

    def headers(self) -> dict[str, str]:
        return {"Content-Type": "application/json", **_EXTRA_HEADERS.get(self.status, {})}

    def last_reply(self) -> bytes:
        """The whole reply, for a connection on which there is no request to answer."""
        body = self.body()
        headers = {**self.headers(), "Content-Length": len(body), "Connection": "close"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return (
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}\r\n{lines}\r\n".encode()
            + body
        )


def unknown_token() -> Refusal:
    return Refusal(
        "invalid_api_key", "send a valid gim token or API key as `Authorization: Bearer TOKEN`"
    )
