"""A tour of gim on this machine: one server, three agents, jobs, files, a service and a pool."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from instance_manager import Client

GIM = [sys.executable, "-m", "instance_manager"]
AGENTS = {
    "this-machine": [],  # the real GPUs, if NVML finds any
    "fake-a": ["--fake-gpus", "H100:4"],
    "fake-b": ["--fake-gpus", "L40S:2"],
}
SERVICE = """\
kind: service
name: chat
command: [sh, -c, 'exec "$PYTHON" -S -m http.server -b 127.0.0.1 -d www "$PORT"']
readiness: /
gpus: L40S:0.5
replicas: 5
min_replicas: 2
"""
CONFIG = """\
pools:
  - {name: burst, provider: local, gpus: "B200:8", max_machines: 2, idle_timeout: 2s}
"""
TRAIN = """\
step=$(cat out/step 2>/dev/null || echo 0)
echo "on $GIM_NODE, from step $step"
mkdir -p out; echo $((step + 100)) > out/step
[ "$step" -gt 0 ] || { echo "saved a checkpoint"; sleep infinity; }
"""
SHOW_GPUS = 'echo "on $GIM_NODE with $CUDA_VISIBLE_DEVICES"'


def heading(text: str) -> None:
    print(f"\n# {text}", flush=True)


def gim(*arguments: str) -> None:
    print(f"$ gim {shlex.join(arguments)}", flush=True)
    subprocess.run([*GIM, *arguments], check=True, stderr=subprocess.STDOUT, timeout=120)


def wait_until(condition: Callable[[], object], what: str) -> Any:
    deadline = time.monotonic() + 60
    while not (result := condition()):
        if time.monotonic() > deadline:
            logs = "".join(log.read_text() for log in Path().glob("*.log"))
            sys.exit(f"gave up waiting for {what}\n{logs}")
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def daemon(name: str, *arguments: str) -> Iterator[None]:
    # In a session of its own, so that after Ctrl-C it is still there to stop the work.
    with (
        Path(f"{name}.log").open("w") as log,
        subprocess.Popen([*GIM, *arguments], stderr=log, start_new_session=True) as process,
    ):
        try:
            yield
        finally:
            process.terminate()


def cancel_everything(client: Client) -> None:
    """Work outlives the server and the agents, and so do launched machines, so they go first."""
    for workload in [client.cancel(workload) for workload in client.queue()]:
        client.wait(workload, timeout=30)
    wait_until(lambda: pool_is_empty(client), "the pool's machines to go")


def pool_is_empty(client: Client) -> bool:
    return all(i.registered or i.status == i.TERMINATED for i in client.instances())


def files(client: Client) -> None:
    heading("This job's code is uploaded, and its folder `out` is kept.")
    Path("project").mkdir()
    Path("project/train.sh").write_text(TRAIN)
    print(TRAIN, end="")
    flags = ["--name", "tune", "--gpus", "1", "--upload", "project", "--keep", "out"]
    gim("submit", *flags, "--", "sh", "train.sh")
    node = client.wait("tune", until="running", timeout=60).replicas[0].parts[0].node
    wait_until(lambda: b"checkpoint" in b"".join(client.logs("tune")), "the checkpoint")
    gim("logs", "tune")

    heading("Its node is drained. The checkpoint follows it to another, and then comes here.")
    gim("drain", node, "--deadline", "0s")
    gim("wait", "tune")
    gim("logs", "tune")
    gim("download", "tune", "results")
    print(f"$ cat results/out/step\n{Path('results/out/step').read_text()}", end="")
    gim("uncordon", node)


def gateway(client: Client) -> None:
    heading("The gateway gives its replicas one address. An API key lets a caller in.")
    log = Path("gateway.log")
    url = wait_until(lambda: re.search(r"is at (\S+)", log.read_text()), "the gateway")[1]
    address = f"{url}/services/chat/hello"
    print(f'$ curl -H "Authorization: Bearer $(gim key create)" {address}')
    headers = {"Authorization": f"Bearer {client.create_api_key()}"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call() -> bytes:
        with contextlib.suppress(urllib.error.HTTPError):  # The new key may still be on its way.
            return direct.open(urllib.request.Request(address, headers=headers), timeout=60).read()
        return b""

    print(wait_until(call, "a reply").decode(), end="")


def tour(client: Client) -> None:
    heading("Three agents have joined. Each is a node, and has an instance.")
    gim("nodes")
    gim("instances")

    heading("A job gets its GPUs in CUDA_VISIBLE_DEVICES, and its output streams back.")
    gim("run", "--gpus", "2", "--", "sh", "-c", SHOW_GPUS)
    real = [gpu for s in client.nodes() for gpu in s.node.inventory.gpus if not gpu.fake]
    if real:
        gim("submit", "--name", "real", "--gpus", f"{real[0].model}:1", "--", "sleep", "infinity")

    files(client)

    heading("A service asks for five halves of an L40S. Four fit, and two would have done.")
    Path("www").mkdir()
    Path("www/hello").write_text("Hello from a replica.\n")
    os.environ["PYTHON"] = sys.executable
    Path("chat.yaml").write_text(SERVICE)
    print(SERVICE, end="")
    gim("apply", "-f", "chat.yaml")
    wait_until(lambda: client.show("chat").ready_replicas >= 4, "the service")
    gim("show", "chat")
    gateway(client)

    heading("One job takes three of the H100s, so the next has to wait. The queue says why.")
    gim("submit", "--name", "train", "--gpus", "H100:3", "--", "sleep", "infinity")
    gim("submit", "--name", "eval", "--gpus", "H100:2", "--", "sh", "-c", SHOW_GPUS)
    client.wait("train", until="running", timeout=60)
    gim("queue")

    heading("As soon as the first has gone, the second runs.")
    gim("cancel", "train")
    gim("wait", "eval")
    gim("logs", "eval")

    heading("No node has a B200, so the pool `burst` launches a machine (with fake ones).")
    print(CONFIG, end="")
    gim("run", "--pool", "burst", "--gpus", "B200:1", "--", "sh", "-c", SHOW_GPUS)
    gim("pools")

    heading("Once it has been idle for two seconds, it is terminated.")
    wait_until(lambda: pool_is_empty(client), "the machine to go")
    gim("instances", next(i.instance_id for i in client.instances() if not i.registered))


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gim-demo-"))
        stack.enter_context(contextlib.chdir(folder))
        store = f"sqlite://{folder}/store.db"
        Path("gim.yaml").write_text(CONFIG)
        flags = ["--listen", "127.0.0.1:0", "--store", store, "--config", "gim.yaml"]
        stack.enter_context(daemon("server", "server", "--data-dir", "server", *flags))
        wait_until(Path("server/admin.yaml").exists, "the server")
        os.environ["GIM_CREDENTIALS"] = str(Path("server/admin.yaml").resolve())
        for name, flags in AGENTS.items():
            joining = ["--credentials", "server/agent.yaml", "--name", name]
            stack.enter_context(daemon(name, "agent", "--data-dir", name, *joining, *flags))
        stack.enter_context(daemon("gateway", "gateway", "--listen", "127.0.0.1:0"))
        client = stack.enter_context(Client())
        stack.callback(cancel_everything, client)
        wait_until(
            lambda: sum(i.status == i.RUNNING for i in client.instances()) == len(AGENTS),
            "the agents",
        )
        tour(client)
    heading("All stopped and removed. To start a fleet of your own: .venv/bin/gim up")


if __name__ == "__main__":
    main()
