"""Prove with PyTorch that a node's `--isolate gpus` works on its real GPUs.

It submits small jobs to the node, so it needs credentials and waits for free GPUs like any user.
Each job ignores what gim told it, and reports the GPUs that it can compute on all the same.
"""

import argparse
import json
import sys
from typing import Any, NamedTuple

from instance_manager import Client, GimError
from instance_manager.common.nodes import pool_of

# This runs on the node, where only the standard library and PyTorch can be counted on.
JOB = """
import glob, json, os, sys

if sys.argv[1] == "unset":
    del os.environ["CUDA_VISIBLE_DEVICES"]
opened = []
for path in sorted(glob.glob("/dev/nvidia[0-9]*")):
    try:
        os.close(os.open(path, os.O_RDWR))
        opened.append(path)
    except PermissionError:
        pass

import torch

if not torch.version.cuda:
    sys.exit("this PyTorch was built without CUDA")
used = []
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    ones = torch.ones(1000, device=f"cuda:{index}")
    assert ones.sum().item() == ones.to("cuda:0").sum().item() == 1000
    used.append(str(torch.cuda.get_device_properties(index).uuid))
given = os.environ.get("GIM_GPU_UUIDS", "").replace(",", " ").split()
print("found", json.dumps({"given": given, "used": used, "opened": opened}))
"""


class Case(NamedTuple):
    name: str
    gpus: int
    by_index: bool = False


CASES = (
    Case("no claim, CUDA_VISIBLE_DEVICES unset", 0),
    Case("one GPU, CUDA_VISIBLE_DEVICES unset", 1),
    Case("one GPU, by index", 1, by_index=True),
    Case("two GPUs, CUDA_VISIBLE_DEVICES unset", 2),
    Case("two GPUs, by index", 2, by_index=True),
)


def problem(case: Case, found: dict[str, list[str]]) -> str:
    """What is wrong with what a job found, or "" if it had its own GPUs and no others."""
    given, used, opened = found["given"], found["used"], found["opened"]
    if len(opened) != case.gpus:
        return f"it claimed {case.gpus}, and opened {', '.join(opened) or 'no card'}"
    if len(used) != case.gpus:
        return f"it claimed {case.gpus}, and PyTorch computed on {len(used)}"
    # PyTorch may give a MIG slice its card's UUID, so slices are only counted.
    cards = [uuid.removeprefix("GPU-") for uuid in given if not uuid.startswith("MIG-")]
    if cards and (cards != used if case.by_index else sorted(cards) != sorted(used)):
        return f"it was given {', '.join(given)}, and PyTorch computed on {', '.join(used)}"
    return ""


def run(client: Client, case: Case, options: dict[str, Any], python: str) -> str:
    command = [python, "-c", JOB, "keep" if case.by_index else "unset"]
    job = client.submit(
        command, name="check-gpu-isolation", gpus=case.gpus, gpu_indexes=case.by_index, **options
    )
    try:
        ended = client.wait(job)
    except KeyboardInterrupt:
        client.cancel(job)
        raise
    lines = b"".join(client.logs(job)).decode(errors="replace").splitlines()
    for line in lines:
        if line.startswith("found "):
            return problem(case, json.loads(line.removeprefix("found ")))
    return f"job {ended.id} did not report: {lines[-1] if lines else 'see `gim show`'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("node", help="the node's name")
    parser.add_argument("--python", default="python3", help="a Python there that has PyTorch")
    arguments = parser.parse_args()
    with Client() as client:
        nodes = {status.node.name: status.node for status in client.nodes()}
        if not (node := nodes.get(arguments.node)):
            parser.error(f"there is no node named {arguments.node}")
        gpus = [gpu for gpu in node.inventory.gpus if not gpu.fake and not gpu.unavailable]
        if not gpus:
            parser.error(f"{node.name} offers no real GPU")
        # A process can use only one MIG slice.
        most = 1 if any(gpu.mig_parent for gpu in gpus) else len(gpus)
        options = {"node": [node.name], "pool": pool_of(node.inventory), "time": "5m"}
        failures = 0
        for case in CASES:
            if case.gpus > most:
                print(f"skipped  {case.name}: it needs {case.gpus} whole cards")
                continue
            trouble = run(client, case, options, arguments.python)
            print(f"FAILED   {case.name}: {trouble}" if trouble else f"ok       {case.name}")
            failures += bool(trouble)
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GimError as error:
        sys.exit(str(error))
