"""Run each scenario of scenarios.sh on a real Slurm and on a real gim fleet, and compare the
variables, files, states and exit codes. It fails on a difference that differences.toml lacks.
"""

import argparse
import difflib
import fnmatch
import os
import re
import signal
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.slurm.fleet import gim_fleet
from tools.slurm.real import FIRST_JOB_ID, missing, real_slurm

SCENARIOS = Path(__file__).with_name("scenarios.sh")
DIFFERENCES = Path(__file__).with_name("differences.toml")
_PATIENCE_SECONDS = 300
_AT_ONCE = 6

# What is not expected to be equal: the wording of diagnostics, and the time.
_BLURRED = (
    (re.compile(r"^(srun|slurmstepd[-\w]*|gim): .*\n", re.MULTILINE), ""),
    (re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d"), "<time>"),
    (re.compile(r"(?<= )0:\d\d\b|(?<=RunTime=)00:00:\d\d"), "0:ss"),
)


def scenario_names():
    return re.findall(r"^((?:shared|alone)_\w+)\(\)", SCENARIOS.read_text(), re.MULTILINE)


def observe(name, env, parent):
    """Run one scenario, and return the text of each thing that it saw."""
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as scratch:
        folder, ids, log = (Path(scratch, each) for each in ("work", "ids", "log"))
        folder.mkdir()
        ids.touch()
        command = ["bash", "-c", 'source "$0"; "$1"; touch finished', SCENARIOS, name]
        options = {"cwd": folder, "stdin": subprocess.DEVNULL, "start_new_session": True}
        with log.open("w") as file:
            shell = subprocess.Popen(command, env={**env, "IDS": ids}, stderr=file, **options)
        try:
            shell.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
        if not (folder / "finished").exists():
            # Its jobs would hold up the scenarios that need both nodes.
            subprocess.run(["scancel", *ids.read_text().split()], env=env, capture_output=True)
            return {"unfinished": log.read_text()[-1000:]}
        return read_folder(folder, ids.read_text().split())


def read_folder(folder, ids):
    def blur(text):
        text = text.replace(str(folder), "<folder>")
        for index, job in enumerate(ids):
            text = re.sub(rf"(?<!\d){job}(?!\d)", f"<{chr(ord('A') + index)}>", text)
        for pattern, replacement in _BLURRED:
            text = pattern.sub(replacement, text)
        return text

    seen = {}
    for file in filter(Path.is_file, folder.rglob("*")):
        name, text = blur(str(file.relative_to(folder))), blur(file.read_text())
        seen[name] = "" if file.suffix == ".vars" else text
        if file.suffix == ".vars":
            for variable, _, value in (line.partition("=") for line in text.splitlines()):
                seen[f"{name}/{variable}"] = value
    return seen


def observe_all(names, env, parent=None):
    shared = [name for name in names if name.startswith("shared_")]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        results = pool.map(lambda name: observe(name, env, parent), shared)
        seen = dict(zip(shared, results, strict=True))
    return seen | {name: observe(name, env, parent) for name in names if name not in seen}


def on_slurm(names):
    with real_slurm() as env:
        return observe_all(names, env)


def on_gim(names):
    with gim_fleet() as site:
        client = site.client()
        # Use up the small ids, so that both sides' are equally wide.
        for _ in range(FIRST_JOB_ID - 1):
            client.cancel(client.submit(["true"], hold=True).id)
        return observe_all(names, site.env, site.folder)


def differing(slurms, gims):
    """The names of what differs. A scenario that did not finish differs, whatever it said."""
    names = sorted(slurms.keys() | gims.keys())
    return [name for name in names if name == "unfinished" or slurms.get(name) != gims.get(name)]


def is_meant(difference, path, gims_text):
    """An entry excuses one outcome, so gim's side is still checked. By default, that is absence."""
    if not any(fnmatch.fnmatchcase(path, pattern) for pattern in difference["names"]):
        return False
    if "gim" not in difference or gims_text is None:
        return "gim" not in difference and gims_text is None
    return bool(re.fullmatch(difference["gim"], gims_text.strip()))


def describe(path, slurms_text, gims_text):
    sides = [
        ["(absent)"] if text is None else text.split("\n") for text in (slurms_text, gims_text)
    ]
    lines = list(difflib.unified_diff(*sides, n=1, lineterm=""))[3:] or sides[1]
    return "\n".join([f"  {path} (- Slurm, + gim)", *(f"    {line}" for line in lines)])


def report(slurm, gim):
    """Print each scenario's verdict, and return how many differ in a way that is not meant."""
    meant = tomllib.loads(DIFFERENCES.read_text())["difference"]
    failures, compared, excused = 0, 0, 0
    for function, slurms in slurm.items():
        scenario, gims = function.partition("_")[2], gim[function]
        different = differing(slurms, gims)
        problems = [
            describe(f"{scenario}/{name}", slurms.get(name), gims.get(name))
            for name in different
            if not any(is_meant(each, f"{scenario}/{name}", gims.get(name)) for each in meant)
        ]
        print(f"{'DIFFERS' if problems else 'same':8}{scenario}", *problems, sep="\n")
        failures += bool(problems)
        compared += len(slurms.keys() | gims.keys())
        excused += len(different) - len(problems)
    print(f"{failures} of {len(slurm)} scenarios differ.", end=" ")
    print(f"Of {compared} files and values, {excused} differ as {DIFFERENCES.name} says.")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the scenarios with one in their name")
    words = parser.parse_args().words or [""]
    names = [name for name in scenario_names() if any(word in name for word in words)]
    if not names:
        parser.error("no scenario has such a name")
    if reason := missing():
        sys.exit(f"Cannot start Slurm: {reason}.")
    with ThreadPoolExecutor() as pool:
        slurm, gim = pool.submit(on_slurm, names), pool.submit(on_gim, names)
    sys.exit(1 if report(slurm.result(), gim.result()) else 0)


if __name__ == "__main__":
    main()
