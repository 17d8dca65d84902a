"""Run the manual's example of a real model, and roll it out while the `openai` client streams.

Usage: python -m tools.serving.trial FILE, where to_gguf.py wrote the file. It needs `llama-server`
and the package openai, and stays on loopback.
"""

import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI

from tests.support.processes import processes_in
from tests.support.waiting import wait_until
from tools.bench.sites import scratch_site
from tools.serving.harness import free_address

MANUAL = Path(__file__).parents[2] / "docs/serving.md"
CALLERS = 3
TOKENS = 32


def example(language):
    section = MANUAL.read_text().split("## A real model on CPUs")[1]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def stream(client):
    """Returns how long it took. The model may not stop early, so a cut cannot pass for an end."""
    began = time.monotonic()
    *chunks, last = client.chat.completions.create(
        model="smollm2",
        messages=[{"role": "user", "content": "Tell me a long story about a lighthouse."}],
        max_tokens=TOKENS,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    assert chunks[-1].choices[0].finish_reason == "length", chunks[-1]
    assert last.usage.completion_tokens == TOKENS, last
    return time.monotonic() - began


def keep_streaming(client, seconds, stop):
    while not stop.is_set():
        seconds.append(stream(client))


def roll_out(site, client, file):
    """Returns how long each stream took, and raises the error of any that failed."""
    old, seconds, stop = processes_in(site.folder, "--alias"), [], threading.Event()
    assert len(old) == 2, old
    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(keep_streaming, client, seconds, stop) for _ in range(CALLERS)]
        try:
            file.write_text(file.read_text().replace("-c 2048", "-c 4096"))
            site.out("apply", "-f", file)
            site.client().wait("smollm2", until="rolled out", timeout=300)
            wait_until(lambda: not any(each.is_running() for each in old), 120, 0.2)
        finally:
            stop.set()
    for caller in callers:
        caller.result()
    assert len(processes_in(site.folder, "4096")) == 2
    return seconds


def main(model):
    with scratch_site() as site:
        gateway, file = free_address(), site.folder / "smollm2.yaml"
        site.server("--gateway", gateway, command="up")
        (site.folder / "smollm2.gguf").symlink_to(model.resolve(strict=True))
        file.write_text(example("yaml"))
        site.out("apply", "-f", file, "--wait")
        key, url = site.out("key", "create").strip(), f"http://{gateway}/v1"
        env = {**site.env, "OPENAI_API_KEY": key, "OPENAI_BASE_URL": url}
        subprocess.run([sys.executable, "-c", example("python")], env=env, check=True, timeout=300)

        client = OpenAI(api_key=key, base_url=url, max_retries=0, timeout=120)
        assert [each.id for each in client.models.list()] == ["smollm2"]
        asked = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model="smollm2", messages=asked, temperature=0)
        assert "Paris" in reply.choices[0].message.content, reply
        seconds = roll_out(site, client, file)
    print(
        f"\n{len(seconds)} streams of {TOKENS} tokens ran during the roll-out, and took "
        f"{min(seconds):.1f} to {max(seconds):.1f} s. None failed or was cut."
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
