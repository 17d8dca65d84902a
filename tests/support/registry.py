"""A real image registry on loopback, and tiny images to push to it."""

import base64
import contextlib
import functools
import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
import time
import urllib.request
from pathlib import Path

import pytest

USER, PASSWORD = "puller", "open-sesame-7"
_BCRYPT_OF_PASSWORD = "$2b$04$YLo1FKGGkmH2Ajs2Zr0oYe7uHF/tMjp8wo5q8LWP3aRTtUTsPnu3i"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_OCI = "application/vnd.oci.image"

needs_registry = pytest.mark.programs("docker-registry", "busybox")
needs_apptainer = pytest.mark.programs("apptainer")


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def layer(files=(), links=(), folders=()):
    """A tar archive. `files` gives each path's content, and `links` each link's target."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:

        def add(path, data=b"", **fields):
            entry = tarfile.TarInfo(path.lstrip("/"))
            for name, value in {"mode": 0o755, "size": len(data), **fields}.items():
                setattr(entry, name, value)
            tar.addfile(entry, io.BytesIO(data))

        for path in folders:
            add(path, type=tarfile.DIRTYPE)
        for path, data in dict(files).items():
            add(path, data.encode() if isinstance(data, str) else data)
        for path, target in dict(links).items():
            add(path, type=tarfile.SYMTYPE, linkname=target)
    return out.getvalue()


@functools.cache
def _busybox_layer():
    program = shutil.which("busybox")
    names = subprocess.check_output([program, "--list"], text=True).split()
    links = {f"bin/{name}": "busybox" for name in names if name != "busybox"}
    folders = ("bin", "dev", "etc", "proc", "sys", "tmp")
    return layer({"bin/busybox": Path(program).read_bytes()}, links, folders)


class Registry:
    """Use it in a `with`. With `private`, it wants USER and PASSWORD."""

    def __init__(self, folder, private=False):
        self._folder, self._private = Path(folder), private
        self._log = self._folder / "registry.log"
        self.host = "127.0.0.1:0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """After `stop`, it comes back on the same port with the same images."""
        self._folder.mkdir(parents=True, exist_ok=True)
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self._folder / "data")}},
            "http": {"addr": self.host, "secret": "test"},
        }
        if self._private:
            (passwords := self._folder / "htpasswd").write_text(f"{USER}:{_BCRYPT_OF_PASSWORD}\n")
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(passwords)}}
        (path := self._folder / "config.yml").write_text(json.dumps(config))
        with self._log.open("w") as log:
            command = ["docker-registry", "serve", path]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while not (found := re.search(r'listening on ([\d.:]+)"', self._log.read_text())):
            assert self._process.poll() is None, self._log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        self.host = found[1]

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        self._process.wait()

    def gets(self, part=""):
        """The paths with this in them that it has answered a GET of with 200, since its start."""
        paths = re.findall(r'"GET (\S+) HTTP/1.1" 200', self._log.read_text())
        return [path for path in paths if part in path]

    def push(
        self,
        name="busybox:latest",
        files=(),
        architecture=ARCHITECTURE,
        docker_format=False,
        **config,
    ):
        """Push busybox with these files on top, and return the image's full name.

        `config` is the image's own, as in Env=["A=1"] or Entrypoint=["/bin/echo"].
        """
        repository, _, tag = name.partition(":")
        manifest = self._manifest(repository, files, architecture, config)
        if docker_format:
            docker = "application/vnd.docker"
            manifest["mediaType"] = f"{docker}.distribution.manifest.v2+json"
            manifest["config"]["mediaType"] = f"{docker}.container.image.v1+json"
            for each in manifest["layers"]:
                each["mediaType"] = f"{docker}.image.rootfs.diff.tar.gzip"
        self._put_manifest(repository, tag or "latest", manifest)
        return f"{self.host}/{name}"

    def push_index(self, name, files_by_architecture):
        repository, _, tag = name.partition(":")
        entries = []
        for architecture, files in files_by_architecture.items():
            manifest = self._manifest(repository, files, architecture, {})
            entry = self._put_manifest(repository, "", manifest)
            entries.append(entry | {"platform": {"os": "linux", "architecture": architecture}})
        index = {"schemaVersion": 2, "mediaType": f"{_OCI}.index.v1+json", "manifests": entries}
        self._put_manifest(repository, tag or "latest", index)
        return f"{self.host}/{name}"

    def digest(self, image):
        repository, _, tag = image.removeprefix(f"{self.host}/").partition(":")
        accept = {"Accept": f"{_OCI}.index.v1+json, {_OCI}.manifest.v1+json"}
        path = f"/v2/{repository}/manifests/{tag or 'latest'}"
        return self._call("HEAD", path, None, accept)["Docker-Content-Digest"]

    def _manifest(self, repository, files, architecture, config):
        layers = [_busybox_layer(), *([layer(files)] if files else [])]
        described = {
            "architecture": architecture,
            "os": "linux",
            "config": {"Env": ["PATH=/bin"], **config},
            "rootfs": {"type": "layers", "diff_ids": [digest_of(each) for each in layers]},
        }
        return {
            "schemaVersion": 2,
            "mediaType": f"{_OCI}.manifest.v1+json",
            "config": self._put_blob(repository, "config.v1+json", json.dumps(described).encode()),
            "layers": [self._put_blob(repository, "layer.v1.tar+gzip", _zipped(x)) for x in layers],
        }

    def _put_blob(self, repository, kind, data):
        upload = self._call("POST", f"/v2/{repository}/blobs/uploads/", b"")["Location"]
        path = f"{upload.partition(self.host)[2]}&digest={digest_of(data)}"
        self._call("PUT", path, data, {"Content-Type": "application/octet-stream"})
        return {"mediaType": f"{_OCI}.{kind}", "digest": digest_of(data), "size": len(data)}

    def _put_manifest(self, repository, tag, manifest):
        data, kind = json.dumps(manifest).encode(), manifest["mediaType"]
        path = f"/v2/{repository}/manifests/{tag or digest_of(data)}"
        self._call("PUT", path, data, {"Content-Type": kind})
        return {"mediaType": kind, "digest": digest_of(data), "size": len(data)}

    def _call(self, method, path, data, headers=()):
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        headers = {"Authorization": f"Basic {login}", **dict(headers)}
        request = urllib.request.Request(f"http://{self.host}{path}", data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as response:
            return response.headers


@functools.cache
def _zipped(data):
    return gzip.compress(data, 1, mtime=0)
