"""Downloading an image into a folder, as an OCI image layout."""

import asyncio
import json
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, NamedTuple

from instance_manager.agent.images.errors import UnusableHere, plain
from instance_manager.agent.images.registry import MALFORMED, Repository
from instance_manager.common.errors import PermanentFailure
from instance_manager.common.images.reference import is_digest

_ARCHITECTURE: Final = {"x86_64": "amd64", "aarch64": "arm64"}.get(
    platform.machine(), platform.machine()
)
_PLATFORM: Final = f"linux/{_ARCHITECTURE}"
_OCI_MANIFEST: Final = "application/vnd.oci.image.manifest.v1+json"
_CONFIG_TYPES: Final = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
_MAX_INDEX_DEPTH: Final = 4
_MAX_LAYERS: Final = 1_000
_MAX_CONFIG_BYTES: Final = 16 * 2**20
_DOWNLOADS_AT_ONCE: Final = 3
_NOT_AN_IMAGE: Final = "it is not a container image in Docker's or OCI's format"


class Manifest(NamedTuple):
    """The description of an image for this node's architecture."""

    digest: str
    media_type: str
    data: bytes
    config: str
    # The size of each layer and of the config, by digest.
    blobs: dict[str, int]

    @property
    def size(self) -> int:
        return sum(self.blobs.values())


async def find_manifest(repository: Repository, digest: str) -> Manifest:
    """If the digest is that of an index of several architectures, choose this node's."""
    for _ in range(_MAX_INDEX_DEPTH):
        data = await repository.manifest(digest)
        try:
            document = json.loads(data)
            if "manifests" not in document:
                return _manifest(digest, data, document)
            digest = _choose(document["manifests"])
        except MALFORMED:
            break
    raise PermanentFailure(_NOT_AN_IMAGE)


def _choose(entries: list[Any]) -> str:
    offered = [_platform_of(each["platform"]) if "platform" in each else "" for each in entries]
    for wanted in (_PLATFORM, ""):
        if wanted in offered:
            return _checked(entries[offered.index(wanted)])[0]
    raise _other_platform(", ".join(sorted(set(offered) - {"unknown/unknown"})))


def _manifest(digest: str, data: bytes, document: Any) -> Manifest:
    config, layers = document["config"], document["layers"]
    blobs = dict(map(_checked, [config, *layers]))
    is_too_large = len(layers) > _MAX_LAYERS or blobs[config["digest"]] > _MAX_CONFIG_BYTES
    if config["mediaType"] not in _CONFIG_TYPES or is_too_large:
        raise ValueError
    return Manifest(digest, document.get("mediaType", _OCI_MANIFEST), data, config["digest"], blobs)


def _checked(descriptor: Any) -> tuple[str, int]:
    """Its digest becomes part of a path."""
    digest, size = descriptor["digest"], descriptor["size"]
    if not (is_digest(digest) and isinstance(size, int) and 0 <= size < 2**50):
        raise ValueError
    return digest, size


def _platform_of(described: Any) -> str:
    return f"{described.get('os') or 'linux'}/{described.get('architecture') or _ARCHITECTURE}"


def _other_platform(offered: str) -> UnusableHere:
    return UnusableHere(f"it is built for {plain(offered)}, and this node is {_PLATFORM}")


async def download(
    repository: Repository, manifest: Manifest, layout: Path, on_bytes: Callable[[int], None]
) -> None:
    def path_of(digest: str) -> Path:
        return layout / "blobs" / digest.replace(":", "/")

    async def fetch(digest: str) -> None:
        await repository.download(digest, manifest.blobs[digest], path_of(digest), on_bytes)

    async def fetch_layers() -> None:
        for digest in layers:
            await fetch(digest)

    path_of(manifest.digest).parent.mkdir(parents=True)
    path_of(manifest.digest).write_bytes(manifest.data)
    entry = {
        "mediaType": manifest.media_type,
        "digest": manifest.digest,
        "size": len(manifest.data),
    }
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
    (layout / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
    await fetch(manifest.config)
    try:
        built_for = _platform_of(json.loads(path_of(manifest.config).read_bytes()))
    except MALFORMED:
        raise PermanentFailure(_NOT_AN_IMAGE) from None
    if built_for != _PLATFORM:
        raise _other_platform(built_for)
    layers = (digest for digest in manifest.blobs if digest != manifest.config)
    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_DOWNLOADS_AT_ONCE):
                tasks.create_task(fetch_layers())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
