"""A workload's view and the actions, in headless Chromium, with a real server and agent."""

import contextlib
import functools
import json
import sys
import time

import pytest

from instance_manager.common.credentials import load_credentials
from instance_manager.common.paths import default_store
from instance_manager.v1.agent_pb2 import AttemptStatus, Heartbeat, Report
from instance_manager.v1.node_pb2 import GpuFault
from instance_manager.v1.readings_pb2 import AttemptReadings, Reading, UsageSummary
from instance_manager.v1.workload_pb2 import Exit, Part, Workload
from tests.support.agents import HandAgent
from tests.support.browser import DESKTOP, PHONE, url_of
from tests.support.processes import Site, address_of, health
from tests.support.redis import free_port
from tests.support.waiting import wait_until
from tests.support.world import GIB, inventory

pytestmark = pytest.mark.slow

MARKUP = "<img src=x>"
LONG_OWNER = "firstname.lastname@research.example.org"
FOREVER = ["sleep", "600"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("fleet"), forks=True)) as site:
        (config := site.folder / "gim.yaml").write_text("{queue: {flag_idle_after: 10m}}")
        site.flags = "--web", f"127.0.0.1:{free_port()}", "--config", config
        site.daemon = site.server(*site.flags)
        site.agent("a")
        site.url, site.admin = url_of(site.daemon), site.client()
        # Only an admin's work runs without an account of its own on the node.
        roles = {"ada": "admin", LONG_OWNER: "admin", "eve": "user", "wall": "viewer"}
        site.files = {name: site.token(name, role) for name, role in roles.items()}
        site.ada, site.other = site.client(site.files["ada"]), site.client(site.files[LONG_OWNER])
        # Work starts in its submitter's folder, and the site ends only what stands in its own.
        with contextlib.chdir(site.folder):
            yield site


@pytest.fixture
def visit(browser, fleet):
    """Opens a workload's view as someone. Signing in is most of a test's cost, so it is kept."""

    def visit(workload, who="ada"):
        if getattr(fleet, "signed_in", None) != who:
            browser.sign_in(fleet.url, load_credentials(fleet.files[who]).token)
            browser.wait_for("#map .node")
            fleet.signed_in = who
        if workload:
            browser.go(f"#/workloads/{workload.id}")
            browser.wait_for(".workload .kind", f" {workload.id}")

    browser.resize(*DESKTOP)
    yield visit
    browser.run("document.querySelectorAll('dialog').forEach((each) => each.close())")
    browser.go("#/")
    for workload in fleet.admin.queue():
        fleet.admin.cancel(workload)
    # Refusals are logged too. A breach of the Content-Security-Policy would be among the rest.
    assert [error for error in browser.errors() if "Failed to load resource" not in error] == []


@contextlib.contextmanager
def further_node(fleet, name):
    """Its agent is driven by hand. No later test's work may be placed there."""
    with HandAgent(fleet.data / "agent.yaml", name) as agent:
        next(agent.replies)
        try:
            yield agent
        finally:
            fleet.admin.cordon(name)


def facts(browser, selector):
    names, values = (browser.texts(f"{selector} {tag}") for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def relay(tmp_path):
    """A command that prints what is appended to the file, and the file."""
    (file := tmp_path / "input").touch()
    return ["tail", "-n+1", "-s0.05", "-f", str(file)], file.open("ab", buffering=0)


def wait_for_polls(browser, count=2):
    script = """performance.setResourceTimingBufferSize(1e5);
        return performance.getEntriesByType("resource")
            .filter(({ name }) => name.endsWith("GetWorkload")).length"""
    before = browser.run(script)
    wait_until(lambda: browser.run(script) >= before + count, pause=0.2)


def test_a_waiting_job_shows_its_place_its_start_and_who_is_in_the_way(browser, fleet, visit):
    holder = fleet.other.submit(FOREVER, name=MARKUP, gpus=2, time="1h")
    fleet.admin.wait(holder, until="running")
    ahead = fleet.other.submit(FOREVER, gpus=2, time="1h")
    job = fleet.ada.submit(["python", "--secret"], gpus="H100:2", priority=-1)
    visit(job)
    browser.wait_for(".why", "In the way")

    why = fleet.ada.why(job)
    assert facts(browser, ".why")["Place in the queue"] == f"number {why.position}" == "number 2"
    assert browser.texts(".why a") == [holder.id, ahead.id]
    assert facts(browser, ".request")["GPUs"] == "2 · H100"
    assert "secret" not in browser.texts(".workload")[0]
    browser.resize(*PHONE)
    assert not browser.scrolls_sideways()

    browser.click(".others:last-child a")
    start = time.localtime(fleet.ada.why(ahead).estimated_start)
    browser.wait_for(".why dd", time.strftime("by %Y-%m-%d %H:%M:%S", start))
    browser.click(".why a")
    browser.wait_for(".workload h2", MARKUP)
    assert browser.run("return document.querySelector('[src=x]')") is None


def test_an_unknown_id_gets_a_clear_message(browser, visit):
    visit(None)
    browser.go("#/workloads/999999")
    browser.wait_for(".absent", "There is no workload “999999”")


def test_the_log_starts_with_its_tail_and_stays_put_when_scrolled_up(
    browser, fleet, visit, tmp_path
):
    command, output = relay(tmp_path)
    with output:
        output.write(b"".join(b"line %d\n" % number for number in range(1500)))
        job = fleet.ada.submit(command)
        wait_until(lambda: b"line 1499" in b"".join(fleet.ada.logs(job)))
        visit(job)
        browser.wait_for(".output", "line 1499")
        assert browser.texts(".output div")[0] == "line 500"
        browser.wait_for(".log", f"“gim logs {job.id}” has them")

        browser.run("document.querySelector('.output').scrollTop = 100")
        browser.wait_for(".jump")
        output.write(b"".join(b"more %d\n" % number for number in range(6000)))
        wait_until(lambda: b"more 5999" in b"".join(fleet.ada.logs(job, tail=1)))
        wait_for_polls(browser)
        assert browser.run("return document.querySelector('.output').scrollTop") == 100
        assert browser.texts(".output div")[0] == "line 500"

        browser.click(".jump")
        browser.wait_for(".output", "more 5999")
        assert len(browser.texts(".output div")) <= 5000


def test_the_log_goes_on_without_gap_or_repeat_after_the_server_restarts(
    browser, fleet, visit, tmp_path
):
    command, output = relay(tmp_path)
    with output:
        visit(fleet.ada.submit(command))
        output.write("before\nhalf é".encode()[:-1])
        browser.wait_for(".output", "half")
        fleet.daemon.crash()
        browser.wait_for(".log-state", "Reconnecting")
        output.write("é\nafter\n".encode()[1:])
        fleet.daemon = fleet.server(*fleet.flags)
        browser.wait_for(".output", "after")
    assert browser.texts(".output div") == ["before", "half é", "after"]


def test_the_log_goes_on_without_gap_or_repeat_after_a_freeze_and_after_failovers(
    browser, fleet, visit, tmp_path
):
    command, output = relay(tmp_path)
    with output:
        job = fleet.ada.submit(command)
        visit(job)
        output.write(b"before\n")
        browser.wait_for(".output", "before")
        fleet.daemon.freeze()
        try:
            output.write(b"while frozen\n")
            browser.wait_for("#pulse", "Not live")
        finally:
            fleet.daemon.thaw()
        browser.wait_for(".output", "while frozen")

        second = fleet.standby("--store", default_store(fleet.data))
        fleet.daemon.freeze()
        try:
            wait_until(lambda: health(address_of(fleet.folder / "standby")), timeout=60)
            output.write(b"under another leader\n")
        finally:
            fleet.daemon.thaw()
        browser.wait_for("#notice", "This server is a standby")
        second.crash()
        output.write(b"after\n")
        browser.wait_for(".output", "after")
    expected = ["before", "while frozen", "under another leader", "after"]
    assert browser.texts(".output div") == expected


def test_a_hidden_tab_lets_go_of_its_stream_and_catches_up(browser, fleet, visit, tmp_path):
    command, output = relay(tmp_path)
    ended = "return performance.getEntriesByType('resource').some((e) => /ReadLog/.test(e.name))"
    hide = """const [value] = arguments;
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"))"""
    with output:
        visit(fleet.ada.submit(command))
        output.write(b"one\n")
        browser.wait_for(".output", "one")
        browser.run("performance.clearResourceTimings()")
        try:
            browser.run(hide, True)
            wait_until(lambda: browser.run(ended))
            output.write(b"two\n")
        finally:
            browser.run(hide, False)
        browser.wait_for(".output", "two")
    assert browser.texts(".output div") == ["one", "two"]


def test_the_log_follows_a_retry_and_each_attempt_can_be_chosen(browser, fleet, visit, tmp_path):
    script = "[ -e go ] && exec echo second; echo first; until [ -e go ]; do sleep .1; done"
    visit(fleet.ada.submit(["sh", "-c", f"cd {tmp_path}; {script}; exit 3"], retries=1))
    browser.wait_for(".output", "first")
    (tmp_path / "go").touch()
    browser.wait_for(".badge", "succeeded")
    browser.wait_for(".output", "second")
    assert browser.texts(".output div") == ["first", "Attempt 2", "second"]
    assert browser.texts(".attempts td.words") == ["succeeded", "exited with code 3"]

    browser.click("[name=attempt] [value='1']")
    wait_until(lambda: browser.texts(".output div") == ["first"])


@pytest.mark.parametrize("who", ["wall", "eve"])
def test_others_get_no_log_and_no_buttons(browser, fleet, visit, who):
    visit(fleet.ada.submit(FOREVER), who)
    browser.wait_for(".log", "Only ada and admins may read this log.")
    assert browser.texts(".workload button") == browser.texts(".output") == []


def test_a_job_is_released_held_and_cancelled_by_keyboard(browser, fleet, visit):
    job = fleet.client(fleet.files["eve"]).submit(FOREVER, name=MARKUP, hold=True, start="+2h")
    visit(job, "eve")
    browser.wait_for(".actions", "Release")
    browser.run("document.querySelector('.workload .actions button').focus()")
    for label, state in (("Hold", Workload.QUEUED), ("Release", Workload.HELD)):
        browser.press("Enter")
        wait_until(lambda label=label: browser.focused() == label)
        assert fleet.ada.show(job).state == state

    browser.press("Tab", "Enter")
    browser.wait_for(".ask h2", f"Cancel job {job.id} ({MARKUP})?")
    assert browser.focused() == "Go back"
    browser.press("Escape")
    assert (browser.focused(), fleet.ada.show(job).state) == ("Cancel…", Workload.HELD)
    browser.press("Enter", "Tab", "Enter")
    browser.wait_for(".badge", "cancelled")
    assert browser.texts(".workload .actions button") == []


def test_scaling_down_says_what_stops_and_shows_a_refusal(browser, fleet, visit, tmp_path):
    spec = {"kind": "service", "name": "web", "command": FOREVER, "replicas": 4, "min_replicas": 2}
    (file := tmp_path / "web.yaml").write_text(json.dumps(spec))
    (service,) = fleet.ada.apply(file)
    visit(service)
    browser.wait_for(".service", "4 of 4 replicas")
    assert len(browser.texts(".replicas tbody tr")) == 4

    browser.click(".actions .scale")
    browser.run("document.activeElement.select()")
    browser.press("1")
    wait_for_polls(browser)
    browser.wait_for(".ask", "3 replicas will stop.")
    browser.press("Enter")
    browser.wait_for(".ask [role=alert]", "1 is below the service's `min_replicas` of 2")

    browser.run("document.activeElement.select()")
    browser.press("3", "Enter")
    browser.wait_for(".service", "3 of 3 replicas")
    assert browser.texts(".ask") == []


def test_a_service_shows_its_address_and_its_requests(browser, fleet, visit, tmp_path):
    command = ["sh", "-c", f"exec {sys.executable} -m http.server --bind 127.0.0.1 $PORT"]
    spec = {"kind": "service", "name": "chat", "command": command, "port": True}
    (file := tmp_path / "chat.yaml").write_text(json.dumps(spec))
    (service,) = fleet.ada.apply(file)
    visit(service)
    browser.wait_for(".service", "unknown, as no gateway is reporting")
    gateway = fleet.start("gateway", "--listen", "127.0.0.1:0")
    try:
        browser.wait_for(".service", "0 in flight and 0 waiting")
        assert facts(browser, ".service")["Address"] == fleet.ada.show(service).traffic.urls[0]
    finally:
        gateway.crash()


def test_a_lease_shows_what_it_holds_and_has_no_log(browser, fleet, visit):
    with fleet.ada.lease(gpus=0.5, name="notebook"):
        visit(fleet.ada.show("notebook"))
        browser.wait_for(".replicas", "1 × 40 GiB")  # noqa: RUF001
        assert browser.texts(".workload .kind")[0].startswith("lease")
        assert browser.texts(".log") == []


def test_an_arrays_members_are_paged(browser, fleet, visit):
    array = fleet.ada.submit(FOREVER, array="1-60", hold=True)
    visit(array)
    browser.wait_for(".members [aria-pressed=true]", "60 waiting")
    browser.wait_for(".members a")
    first = browser.texts(".members a")
    browser.click(".members .turn button:last-child")
    browser.wait_for(".members .turn", "Page 2")
    assert first + browser.texts(".members a") == list(array.members)


def test_an_admin_cordons_and_drains_a_node_after_seeing_what_runs_there(browser, fleet, visit):
    job = fleet.ada.submit(FOREVER, name="no-gpu")
    fleet.admin.wait(job, until="running")
    visit(None)
    browser.click("#map .node")
    browser.wait_for("#details .cordon")
    browser.click("#details .cordon")
    browser.press(*"fans", "Enter")
    browser.wait_for("#details .cordon", "Uncordon")
    assert "fans" in fleet.out("events")

    browser.click("#details .drain")
    browser.wait_for(".ask li", f"job {job.id} (no-gpu) of ada")
    browser.click(".ask option[value='0']")
    browser.click(".ask .danger")
    wait_until(lambda: fleet.ada.show(job).state == Workload.QUEUED)
    browser.click("#details .cordon")
    fleet.admin.wait(job, until="running")


def test_an_admin_clears_a_quarantined_gpu(browser, fleet, visit):
    with further_node(fleet, "faulty") as agent:
        agent.send(inventory=inventory("faulty", [{"fault": GpuFault(id="1", reason="Xid 79")}]))
        visit(None)
        browser.wait_for("#map .quarantined")
        browser.click("#map .quarantined")
        browser.wait_for("#details .clear")
        browser.click("#details .clear")
        wait_until(lambda: not browser.texts("#map .quarantined"))
    assert "faulty-0 cleared" in fleet.out("events")


def test_use_is_plotted_with_gaps_and_its_summary_outlasts_the_job(browser, fleet, visit):
    with further_node(fleet, "measured") as agent:
        job = fleet.admin.submit(FOREVER, gpus=1, memory="8G", node=["measured"])
        order = next(m.assignments for m in agent.replies if m.assignments.assignments)
        status = AttemptStatus(attempt_id=order.assignments[0].attempt_id, state=Part.RUNNING)
        status.started_at = time.time()
        agent.send(report=Report(applied_version=order.version, attempts=[status]))
        fleet.admin.wait(job, until="running")
        summary = UsageSummary(sampled_seconds=90, mean_gpu_percent=40, peak_memory_bytes=2 * GIB)

        def is_taken(at, percent):
            """The server drops readings until its loop has seen the claim, so they are repeated."""
            said = AttemptReadings(attempt_id=status.attempt_id, summary=summary)
            said.latest.CopyFrom(Reading(at=at, gpu_percent=percent, memory_bytes=GIB))
            said.gpu_idle_seconds = 3600 * (percent == 0)
            agent.send(heartbeat=Heartbeat(attempts=[said]))
            return len(fleet.admin.readings(job, history=True)[0].readings) == at

        for at, percent in enumerate((80, None, 0), 1):
            wait_until(functools.partial(is_taken, at, percent), pause=0.1)
        visit(job)
        browser.wait_for(".measure", "0% now")
        browser.wait_for(".flag", "Its GPUs have been idle for 1h")
        browser.wait_for(".measure:last-child canvas")
        assert len(browser.texts(".measure canvas")) == 2
        assert browser.texts(".claim") == ["1 GPU held", "80 GiB held", "none held", "8 GiB held"]
        series = """const [readings, done] = arguments;
            import("./views/measures.js").then((m) => done(m.seriesOf(readings, "gpuPercent")))"""
        readings = [{"gpuPercent": 80}, {}, {"gpuPercent": 0}]
        assert browser.call("/execute/async", script=series, args=[readings]) == [80, None, 0]

        status.MergeFrom(AttemptStatus(state=Part.ENDED, usage=summary))
        status.exit.CopyFrom(Exit(code=0, at=time.time()))
        agent.send(report=Report(applied_version=order.version, attempts=[status]))
        fleet.admin.wait(job)
    fleet.daemon.crash()  # Its readings go with it.
    fleet.daemon = fleet.server(*fleet.flags)
    browser.reload()
    browser.wait_for(".readings", "This summary covers 1m30s")
    assert browser.texts(".used") == ["mean 40%", "not measured", "not measured", "peak 2 GiB"]
    fetched = browser.run("return performance.getEntriesByType('resource').map((e) => e.name)")
    assert not any("uplot" in name for name in fetched)


OUTPUTS = {
    "split characters": ("é漢🙂\n", ["é漢🙂", ""]),
    "a progress bar": ("10%\r50%\r100%\r\ndone", ["100%", "done"]),
    "an erased line": ("a long line\r\x1b[Kok", ["ok"]),
    "nested bars": ("outer 1\ninner 1\x1b[A\router 2\n\rinner 2", ["outer 2", "inner 2"]),
    "colours": ("\x1b[1;31mred\x1b[38;5;1m \x1b(B\x1b[mplain", ["red plain"]),
    "a title and a link": ("\x1b]0;title\x07\x1b]8;;u\x1b\\text\x1b]8;;\x1b\\", ["text"]),
    "control characters": ("ab\bc\x00\x07\td", ["ac\td"]),
    "a far cursor": ("a\x1b[999999999A\x1b[999999999B\x1b[999999999Db", ["b"]),
}
FEED = """const [text, times, size, done] = arguments;
    import("./views/terminal.js").then(({ Terminal }) => {
        const [terminal, bytes] = [new Terminal(), new TextEncoder().encode(text.repeat(times))];
        for (let at = 0; at < bytes.length; at += size) terminal.write(bytes.slice(at, at + size));
        done(terminal.lines.map((line) => line.text));
    })"""


@pytest.mark.parametrize("name", OUTPUTS)
def test_output_reads_as_on_a_terminal_however_it_is_split(browser, visit, name):
    visit(None)
    text, lines = OUTPUTS[name]
    for size in (1, 3, 1000):
        assert browser.call("/execute/async", script=FEED, args=[text, 1, size]) == lines


def test_a_line_that_never_ends_takes_bounded_memory(browser, visit):
    visit(None)
    lines = browser.call("/execute/async", script=FEED, args=["x", 5_000_000, 2**18])
    assert 1_000_000 <= sum(map(len, lines)) < 1_010_000
