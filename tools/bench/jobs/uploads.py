"""How quickly a folder of 5,000 files and 100 MB reaches a job, and what sending it again with one
file changed costs: the `gim` command, a real server on SQLite, and a real agent."""

import os
import random
import statistics
import subprocess
import time

from instance_manager.common.channels import split_address
from tools.bench.reference import STANDARD_LIMIT, Reference
from tools.bench.report import Row, at_most, main
from tools.bench.sites import scratch_site
from tools.fault_run.relay import Relay

FILES, TOTAL_BYTES = 5_000, 100_000_000
# As long as a usual .gitignore. None of its patterns matches, so each is tried on every file.
IGNORED = "".join(f"*.ext{n}\nbuild{n}/\ndocs/gen{n}/*.html\n" for n in range(50))


def make_folder(folder, rng):
    """Most files are small and a few are large, as in a checkout. The content is random."""
    weights = [rng.lognormvariate(0, 1.5) for _ in range(FILES)]
    scale = TOTAL_BYTES / sum(weights)
    files = [folder / f"package{n % 10}" / f"part{n % 250}" / f"file{n}.py" for n in range(FILES)]
    for file, weight in zip(files, weights, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(rng.randbytes(round(weight * scale)))
    (folder / ".gitignore").write_text(IGNORED)
    return files


def tar_seconds(folder, target):
    target.mkdir()
    began = time.perf_counter()
    subprocess.run(["sh", "-c", 'tar -C "$0" -c . | tar -C "$1" -x', folder, target], check=True)
    return time.perf_counter() - began


def first_upload_seconds(site, client, folder):
    """From the start of the command to the moment that the job reads the clock."""
    began = time.time()
    job = site.out("submit", "--upload", folder, "date", "+%s.%N").strip()
    return float(b"".join(client.logs(client.wait(job)))) - began


def second_upload(site, folder, changed):
    """The seconds to the command's end, and the megabytes that it sent, as a relay counts them."""
    with changed.open("ab") as file:
        file.write(b"# changed\n")
    with Relay(split_address(site.address)[1]) as relay:
        relayed = site.folder / "relayed.yaml"
        relayed.write_text(site.credentials.read_text().replace(site.address, relay.address))
        env, began = site.env | {"GIM_CREDENTIALS": str(relayed)}, time.perf_counter()
        done = site.gim("submit", "--hold", "--upload", folder, "true", env=env)
        seconds = time.perf_counter() - began
    assert done.returncode == 0, done.stderr
    assert relay.bytes_in, "the command did not go through the relay"
    return seconds, relay.bytes_in / 1e6


def one_round(seed):
    with scratch_site() as site:
        site.up("--scratch-dir", site.folder / "scratch")
        rng, client = random.Random(seed), site.client()
        files = make_folder(folder := site.folder / "code", rng)
        os.sync()  # Or the server's flushes would wait for the writing of the input.
        first = first_upload_seconds(site, client, folder)
        while any((site.folder / "scratch").iterdir()):
            time.sleep(0.05)
        with Reference().sampling() as reference:
            again, sent = second_upload(site, folder, rng.choice(files))
        return tar_seconds(folder, site.folder / "untarred"), first, reference.standard(again), sent


def measure(quick: bool) -> list[Row]:
    rounds = [one_round(seed) for seed in range(1 if quick else 5)]
    tar, first, again, _ = map(statistics.median, zip(*rounds, strict=True))
    sent = max(each[-1] for each in rounds)
    return [
        at_most(
            "First upload of 100 MB, until the job runs", first, "2x tar + 1 s", 2 * tar + 1, "s"
        ),
        at_most("The same with one file changed, to the answer", again, STANDARD_LIMIT, 1, "s"),
        at_most("What that sends", sent, "limit", 1, "MB"),
    ]


if __name__ == "__main__":
    main(measure)
