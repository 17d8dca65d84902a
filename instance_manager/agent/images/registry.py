"""Reading one repository of an image registry, over the OCI distribution protocol."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import json
import os
import re
import ssl
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO, Final

import aiohttp
from yarl import URL

from instance_manager.agent.images.errors import Unreachable, plain
from instance_manager.common.channels import is_loopback
from instance_manager.common.errors import PermanentFailure
from instance_manager.common.images.reference import DOCKER_HUB, ImageReference, is_digest

_ACCEPT: Final = {
    "Accept": "application/vnd.oci.image.index.v1+json, "
    "application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
}
_TIMEOUT: Final = aiohttp.ClientTimeout(connect=20, sock_read=60)
_ANSWER_SECONDS: Final = 60
_MAX_DOCUMENT_BYTES: Final = 4 * 2**20
_CHUNK_BYTES: Final = 2**20
_REDIRECTS: Final = (301, 302, 303, 307, 308)
_MAX_REDIRECTS: Final = 10
_TRY_LATER: Final = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# What reading a document of the wrong shape raises.
MALFORMED: Final = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Repository:
    """One user's view of an image's repository. Use it in `async with`.

    Its calls raise Unreachable if trying again may help, and PermanentFailure if not. The login is
    looked for only once the registry asks, and goes only to the registry and its token service.
    """

    def __init__(
        self,
        image: ImageReference,
        find_login: Callable[[], Awaitable[bytes]],
        insecure_registries: Collection[str],
    ) -> None:
        self._name, self._find_login = image.repository, find_login
        self._insecure = insecure_registries
        host = "registry-1.docker.io" if image.registry == DOCKER_HUB else image.registry
        try:
            self._root = URL(f"https://{host}/v2/{image.repository}/")
        except ValueError:
            raise PermanentFailure("its registry's address is malformed") from None
        self._plain_root = URL(f"http://{host}/v2/{image.repository}/")
        self._may_be_plain = self._is_named_insecure(self._plain_root)
        self._login: bytes | None = None
        self._authorization = ""
        self._secrets: set[str] = set()

    async def __aenter__(self) -> "Repository":
        # `trust_env` stays off, as it would lend users the logins in the agent's ~/.netrc.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=_tls_context()),
            timeout=_TIMEOUT,
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=_CHUNK_BYTES,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def resolve(self, reference: str) -> str:
        """Return the digest of a tag or digest, which proves that this user may pull it."""
        # Docker Hub does not count a HEAD as a pull. Only a GET tells the reason for a refusal.
        async with self._open("HEAD", f"manifests/{reference}", _ACCEPT) as answer:
            digest = answer.headers.get("Docker-Content-Digest", "")
            if answer.status == HTTPStatus.OK and is_digest(digest):
                return digest
        return _digest_of(await self.manifest(reference))

    async def manifest(self, reference: str) -> bytes:
        async with self._open("GET", f"manifests/{reference}", _ACCEPT) as answer:
            await self._check(answer)
            data = await _read(answer)
        if is_digest(reference) and _digest_of(data) != reference:
            raise PermanentFailure("the registry sent a manifest that does not match its digest")
        return data

    async def download(
        self, digest: str, size: int, path: Path, on_bytes: Callable[[int], None]
    ) -> None:
        """Save a blob. A transfer that breaks after some progress is taken up where it broke."""
        with path.open("wb") as file:
            blob = _Blob(file, on_bytes)
            while (before := blob.size) < size:
                try:
                    await self._download_rest(digest, size, blob)
                except Unreachable:
                    if blob.size <= before:
                        raise
                if blob.size <= before:
                    raise Unreachable("the registry sent only part of a layer")
        if blob.size != size or f"sha256:{blob.hash.hexdigest()}" != digest:
            raise PermanentFailure("the registry sent a layer that does not match its digest")

    async def _download_rest(self, digest: str, size: int, blob: "_Blob") -> None:
        headers = {"Accept-Encoding": "identity"}
        if blob.size:
            headers["Range"] = f"bytes={blob.size}-"
        async with self._open("GET", f"blobs/{digest}", headers) as answer:
            await self._check(answer)
            if answer.status != HTTPStatus.PARTIAL_CONTENT:
                blob.restart()
            while blob.size <= size and (chunk := await answer.content.read(_CHUNK_BYTES)):
                await asyncio.to_thread(blob.add, chunk)
                blob.on_bytes(len(chunk))

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answer = await self._ask_registry(method, path, headers)
                # A token may expire during a pull, so any request may be challenged.
                is_own = answer.url.origin() == self._root.origin()
                if answer.status == HTTPStatus.UNAUTHORIZED and is_own:
                    answer.close()
                    await self._log_in(answer.headers.get("WWW-Authenticate", ""))
                    answer = await self._ask_registry(method, path, headers)
            async with answer:
                yield answer
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"the registry cannot be reached: {_cause(error)}") from None
        except UnicodeError:  # The resolver raises this for a name that DNS cannot hold.
            raise PermanentFailure("its registry's address is malformed") from None

    async def _ask_registry(
        self, method: str, path: str, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        try:
            return await self._ask(method, self._root / path, headers, self._authorization)
        except aiohttp.ClientConnectionError as error:
            is_untrusted = isinstance(error, aiohttp.ClientConnectorCertificateError)
            if is_untrusted or not self._may_be_plain or self._root == self._plain_root:
                raise
        self._root = self._plain_root
        return await self._ask(method, self._root / path, headers, self._authorization)

    async def _ask(
        self, method: str, url: URL, headers: Mapping[str, str], authorization: str
    ) -> aiohttp.ClientResponse:
        """Follow redirects. Layers often lie on another host, which gets no authorization."""
        origin = url.origin()
        for _ in range(_MAX_REDIRECTS):
            is_plain = url.scheme == "http" and self._may_be_plain and self._is_named_insecure(url)
            if url.scheme != "https" and not is_plain:
                raise PermanentFailure(
                    f"the registry points to {plain(url.host or '')} without HTTPS; an operator "
                    "may allow that with --insecure-registry"
                )
            is_trusted = authorization and url.origin() == origin
            answer = await self._session.request(
                method,
                url.with_user(None),
                headers={**headers, "Authorization": authorization} if is_trusted else headers,
                allow_redirects=False,
                proxy=_proxy_for(url),
            )
            if answer.status not in _REDIRECTS:
                return answer
            answer.close()
            url = _url(answer.headers.get("Location", ""), url)
        raise Unreachable("the registry redirects without end")

    async def _log_in(self, challenge: str) -> None:
        if self._login is None:
            self._login = await self._find_login()
        encoded = base64.b64encode(self._login).decode()
        self._secrets |= {encoded, self._login.partition(b":")[2].decode(errors="replace")}
        basic = f"Basic {encoded}" if encoded else ""
        if not challenge.lower().startswith("bearer"):
            self._authorization = basic
            return
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]*))', challenge)
        given = {name.lower(): quoted or bare for name, quoted, bare in pairs}
        # NGC names no service, and may put a scope of its own in the realm.
        query = {"service": given.get("service"), "scope": f"repository:{self._name}:pull"}
        realm = _url(given.get("realm", ""), self._root)
        realm = realm.update_query({name: value for name, value in query.items() if value})
        async with await self._ask("GET", realm, {}, basic) as answer:
            await self._check(answer)
            try:
                issued = json.loads(await _read(answer))
                token = issued.get("token") or issued["access_token"]
                if not re.fullmatch(r"[!-~]+", token):
                    raise ValueError
            except MALFORMED:
                raise Unreachable("the registry's token service gave no token") from None
        self._secrets.add(token)
        self._authorization = f"Bearer {token}"

    async def _check(self, answer: aiohttp.ClientResponse) -> None:
        if answer.status in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            return
        reason = answer.reason or ""
        with contextlib.suppress(*MALFORMED, PermanentFailure):
            said = json.loads(await _read(answer))
            reason = said.get("details") or "; ".join(each["message"] for each in said["errors"])
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            reason = str(reason).replace(secret, "***")
        text = f"the registry answered {answer.status}: {plain(str(reason))}"
        if answer.status in _TRY_LATER or answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise Unreachable(text)
        if answer.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            text += (
                "; check its name and your login"
                if self._login
                else "; check its name, or give a login in APPTAINER_DOCKER_USERNAME and "
                "APPTAINER_DOCKER_PASSWORD, or in a valid ~/.docker/config.json on the node"
            )
        raise PermanentFailure(text)

    def _is_named_insecure(self, url: URL) -> bool:
        named = (URL(f"http://{registry}") for registry in self._insecure)
        return is_loopback(url.host or "") or any(
            (n.host, n.port) == (url.host, url.port) for n in named
        )


class _Blob:
    """A file that is being downloaded, with the size and hash of what it holds so far."""

    def __init__(self, file: BinaryIO, on_bytes: Callable[[int], None]) -> None:
        self._file, self.on_bytes = file, on_bytes
        self.size, self.hash = 0, hashlib.sha256()

    def add(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self.hash.update(chunk)
        self.size += len(chunk)

    def restart(self) -> None:
        self._file.seek(0)
        self.on_bytes(-self.size)
        self.size, self.hash = 0, hashlib.sha256()


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """OpenSSL takes private authorities from SSL_CERT_FILE and SSL_CERT_DIR."""
    return ssl.create_default_context()


def _proxy_for(url: URL) -> str | None:
    if is_loopback(url.host or "") or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _url(text: str, base: URL) -> URL:
    with contextlib.suppress(ValueError):
        # A signed address is valid only exactly as it was written.
        url = base.join(URL(text, encoded=True))
        if re.fullmatch(r"[!-~]+", text) and url.host and url.port:
            return url
    raise PermanentFailure("the registry points to a malformed address")


async def _read(answer: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    async with asyncio.timeout(_ANSWER_SECONDS):
        async for chunk in answer.content.iter_any():
            data += chunk
            if len(data) > _MAX_DOCUMENT_BYTES:
                raise PermanentFailure("the registry's answer is too long")
    return bytes(data)


def _digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _cause(error: Any) -> str:
    """aiohttp's own messages may hold a signed address, or the proxy's password."""
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        detail = getattr(error.certificate_error, "verify_message", "")
        return f"its certificate is not trusted ({plain(detail)})"
    if isinstance(error, aiohttp.ClientSSLError):
        return "it does not speak TLS; an operator may allow that with --insecure-registry"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else plain(error.strerror or "")
    return "the connection broke"
