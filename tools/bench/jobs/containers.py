"""How soon a cached image starts, beside Apptainer alone, and what containers leave behind: one
server, one real agent, and a registry on loopback."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.registry import Registry
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site
from tools.needs import need_programs

PROGRAMS = ("apptainer", "docker-registry", "busybox")
# Busybox's `date` has no fractions of a second, so a file's time tells when the command ran.
TOUCH = ["touch", "ran"]


def ms_until_touched(folder, began):
    touched = (file := folder / "ran").stat().st_mtime
    file.unlink()
    return 1000 * (touched - began)


def through_gim_ms(client, image, folder):
    """From the submit's reply."""
    job = client.submit(TOUCH, image=image, working_dir=folder)
    acknowledged = time.time()
    client.wait(job)
    return ms_until_touched(folder, acknowledged)


def bare_ms(image_file, folder):
    began = time.time()
    subprocess.run(
        ["apptainer", "-s", "exec", "--userns", image_file, *TOUCH], cwd=folder, check=True
    )
    return ms_until_touched(folder, began)


def traces(temporary):
    """Other people's containers on this machine are told apart by the folder that they name."""
    helpers = {
        process.pid
        for process in psutil.process_iter(["cmdline", "environ"])
        if str(temporary) in f"{process.info['cmdline']} {process.info['environ']}"
    }
    return {*helpers, *temporary.iterdir(), *Path("/proc/self/mounts").read_text().splitlines()}


def left_behind(client, image, count, temporary):
    """Each job writes two files. A third of them fail, and a third leave a process running."""
    before = traces(temporary)
    scripts = {"true": 0, "exit 3": 3, "sleep 600 &": 0}
    cases = (list(scripts) * count)[:count]
    jobs = [
        client.submit(["sh", "-ec", f"touch ~/new /tmp/new; {script}"], image=image, gpus=1)
        for script in cases
    ]
    assert [client.wait(job).exit_code for job in jobs] == [scripts[script] for script in cases]
    return len(traces(temporary) - before)


def measure(quick: bool) -> list[Row]:
    need_programs(*PROGRAMS)
    count = 30 if quick else 1000
    with scratch_site() as site, Registry(site.folder / "registry") as registry:
        (temporary := site.folder / "tmp").mkdir()
        for folder in (site.folder, temporary):
            folder.chmod(0o1777)  # A root agent runs its trial container as `nobody`.
        site.env["TMPDIR"] = str(temporary)
        (work := site.folder / "work").mkdir()
        site.up()
        client, image = site.client(), registry.push()
        through_gim_ms(client, image, work)  # This one pulls it.
        (image_file,) = site.data.rglob("*.sif")
        pairs = [
            (through_gim_ms(client, image, work), bare_ms(image_file, work))
            for _ in range(10 if quick else 50)
        ]
        left = left_behind(client, image, count, temporary)
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    print(f"Apptainer alone starts in {bare:.0f} ms", file=sys.stderr)
    name = f"Mounts, processes and folders left by {count:,} containers"
    return [
        at_most(
            "Start of a cached image, median", ours, "1.3x bare + 30 ms", 1.3 * bare + 30, "ms"
        ),
        Row(name, left, "limit", 0, "", left, "none", not left),
    ]


if __name__ == "__main__":
    main(measure)
