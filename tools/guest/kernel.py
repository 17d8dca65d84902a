"""Debian's kernel, fetched into a cache folder and never installed."""

import lzma
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

# For the guest's root folder, and for containers. They bring the modules that they depend on.
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay", "fuse", "loop", "squashfs")


def fetch_kernel(folder: Path) -> None:
    """Make the folder, with `vmlinux` and with `modules` numbered in the order of loading."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        work = Path(name)
        _run("apt-get", "download", _current_package(), cwd=work)
        _run("dpkg-deb", "--extract", *work.glob("*.deb"), work / "package")
        kept = work / "kept"
        (kept / "modules").mkdir(parents=True)
        (image,) = work.glob("package/boot/vmlinuz-*")
        (kept / "vmlinux").write_bytes(_decompress_kernel(image.read_bytes()))
        files = {file.name.partition(".")[0]: file for file in work.glob("package/**/*.ko*")}
        for number, (module, code) in enumerate(_with_dependencies(MODULES, files).items()):
            (kept / "modules" / f"{number:02}-{module}.ko").write_bytes(code)
        shutil.rmtree(folder, ignore_errors=True)
        kept.rename(folder)


def _current_package() -> str:
    listing = _run("apt-cache", "depends", "linux-image-amd64")
    return re.search(r"Depends: (linux-image-\S+)", listing)[1]


def _run(*command, cwd=None) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise SystemExit(
            f"{done.stderr}Could not fetch the guest's kernel, which is Debian's "
            "linux-image-amd64. Run `apt-get update`, and try again."
        )
    return done.stdout


def _decompress_kernel(image: bytes) -> bytes:
    """An emulated processor would spend seconds on this at every boot."""
    # The boot protocol's header gives the set-up code's size, and the payload's place after it.
    start = (image[0x1F1] + 1) * 512 + int.from_bytes(image[0x248:0x24C], "little")
    payload = image[start:]
    is_xz = payload.startswith(b"\xfd7zXZ")
    return lzma.LZMADecompressor().decompress(payload) if is_xz else image


def _with_dependencies(names, files: dict[str, Path]) -> dict[str, bytes]:
    """The code of each module, after all that it needs. One with no file is built in."""
    found = {}
    for name in filter(files.__contains__, names):
        code = files[name].read_bytes()
        if files[name].suffix == ".xz":
            code = lzma.decompress(code)
        needs = re.search(rb"depends=([^\0]*)", code)[1].decode().split(",")
        found |= _with_dependencies(needs, files) | {name: code}
    return found
