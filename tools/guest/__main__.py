"""Run tests/isolation in a QEMU guest that has systemd and cgroup v2 with all its controllers.

    python -m tools.guest [PYTEST ARGUMENTS]

The guest sees this machine's files, and what it writes stays in its own memory. It has no network
but loopback. Its kernel is Debian's, which the first run fetches into .cache/guest.
"""

import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.guest.kernel import fetch_kernel

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
KERNEL = ROOT / ".cache" / "guest"
PACKAGES = ("qemu-system-x86", "busybox-static", "systemd")
# On a busy machine, an emulated guest takes over ten times as long as on an idle one.
TIME_LIMIT_S = 2400
PATIENCE = 10
KERNEL_OPTIONS = (
    "console=ttyS0 panic=-1 quiet systemd.unified_cgroup_hierarchy=1 cgroup_no_v1=all",
    # The emulator reuses its translation of a program only if that loads at the same address.
    "norandmaps",
    # Self-tests and defences, which only cost time here.
    "cryptomgr.notests mitigations=off init_on_alloc=0",
    # These would mistake a busy host for broken hardware, or for a unit that hangs.
    "no_timer_check tsc=reliable nowatchdog systemd.default_timeout_start_sec=900",
)


def main(arguments: list[str]) -> int:
    check_host()
    if not KERNEL.exists():
        print("Fetching the guest's kernel", flush=True)
        fetch_kernel(KERNEL)
    with tempfile.TemporaryDirectory(prefix="gim-guest-") as name:
        work = Path(name)
        (work / "shared").mkdir()
        (work / "shared" / "run").write_text(test_script(arguments))
        build_initramfs(work)
        try:
            command = qemu_command()
            subprocess.run(command, cwd=work, stdin=subprocess.DEVNULL, timeout=TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            print(f"\nThe guest was stopped after {TIME_LIMIT_S} s.", file=sys.stderr)
        if code := read(work / "shared" / "exit-code"):
            return int(code)
        console = read(work / "console")[-5000:]
        sys.exit(f"The tests did not finish. The guest's console ends with:\n{console}")


def check_host() -> None:
    if platform.machine() != "x86_64" or not shutil.which("dpkg-query"):
        sys.exit("The guest runs this machine's own programs, and needs Debian on x86-64.")
    if missing := [package for package in PACKAGES if not is_installed(package)]:
        sys.exit(f"The guest needs more packages: apt-get install {' '.join(missing)}")


def is_installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout == "installed"


def test_script(arguments: list[str]) -> str:
    """The shell script that systemd runs in the guest."""
    variables = {
        "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        "COLUMNS": 100,
        "CI": os.environ.get("CI", ""),
        "GIM_TEST_GUEST": "1",
        "GIM_TEST_PATIENCE": PATIENCE,
        # Loading plug-ins that these tests do not use would take longer than the boot.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    pytest = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    pytest += [f"--timeout={120 * PATIENCE}", "-o", "testpaths=tests/isolation", *arguments]
    # Tests run Python as other accounts too, and it may be installed in a private home folder.
    places = {Path(place).resolve() for place in (ROOT, sys.prefix, sys.base_prefix, *sys.path)}
    folders = {str(f) for place in places for f in (place, *place.parents) if f.is_dir()}
    lines = [
        "exec >/dev/ttyS1 2>&1",
        "stty -F /dev/ttyS1 -opost",
        shlex.join(["chmod", "a+rx", *sorted(folders)]),
        shlex.join(["cd", str(ROOT)]),
        shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *pytest]),
        "echo $? >/guest/exit-code",
        # This waits until all the output has left the serial port.
        "stty -F /dev/ttyS1 opost",
    ]
    return "\n".join(lines) + "\n"


def build_initramfs(work: Path) -> None:
    tree = work / "tree"
    shutil.copytree(KERNEL / "modules", tree / "modules")
    shutil.copytree(HERE / "units", tree / "units")
    (tree / "bin").mkdir()
    shutil.copy("/bin/busybox", tree / "bin")
    shutil.copy(HERE / "init", tree)
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    pack = ["/bin/busybox", "cpio", "-o", "-H", "newc"]
    packed = subprocess.run(pack, cwd=tree, input=names.encode(), capture_output=True, check=True)
    (work / "initramfs").write_bytes(packed.stdout)


def qemu_command() -> list[str | Path]:
    """The command that boots the guest, from the folder that holds its files."""
    # NumPy needs a newer processor than the default. The newest are slower to emulate.
    accelerator, processor = ("kvm", "host") if has_kvm() else ("tcg", "Nehalem")
    share = "local,security_model=none,multidevs=remap"
    return [
        "qemu-system-x86_64",
        *("-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"),
        *("-accel", accelerator, "-cpu", processor, "-smp", "2", "-m", "2G"),
        *("-kernel", KERNEL / "vmlinux", "-initrd", "initramfs"),
        *("-append", " ".join(KERNEL_OPTIONS)),
        *("-virtfs", f"{share},mount_tag=host,path=/,readonly=on"),
        *("-virtfs", f"{share},mount_tag=shared,path=shared"),
        *("-serial", "file:console", "-serial", "stdio"),
    ]


def has_kvm() -> bool:
    """Some virtual machines have /dev/kvm without the hardware that an ordinary kernel needs."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return os.access("/dev/kvm", os.R_OK | os.W_OK) and bool(flags & {"vmx", "svm"})


def read(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""


if __name__ == "__main__":
    # An exception stops the guest and removes its files, which the default action would not.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
