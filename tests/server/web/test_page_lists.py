"""The page's lists, filter, addresses and layout, in Chromium, on a fleet with awkward names."""

import re
import time

import pytest

from instance_manager.common.credentials import load_credentials
from instance_manager.controller.commands.auth import Caller
from instance_manager.state.tables import copy_of
from instance_manager.state.transactions import commit_transactions
from instance_manager.state.workload_lifecycle import save
from instance_manager.v1.node_pb2 import GpuFault
from tests.support.browser import DESKTOP, PHONE
from tests.support.waiting import wait_until
from tests.support.web_fleet import stored_fleet

pytestmark = pytest.mark.slow

LONG_OWNER = "firstname.lastname@research.example.org"
LONG_NODE = "gpu-node-in-the-east-machine-room-0042.cluster.research.example.org"
TWINS = [f"{'sweep_over_learning_rates_' * 4}{end}" for end in ("seed_a", "seed_b")]
REVERSED, HEBREW = "report\u202egpj.exe", "\u05e9\u05dc\u05d5\u05dd"
BOB, EVE, ADA = (Caller(name, is_admin=False) for name in ("bob", "eve", LONG_OWNER))


def flag_as_idle(world, workload_id):
    record = world.snapshot.workloads[workload_id]
    draft = copy_of(record.value)
    draft.gpus_idle_since = world.clock.now - 2.5 * 3600
    commit_transactions(world.storage, world.snapshot, [save(record, draft, world.clock.now)])


def fill(world):
    fault = GpuFault(id="1", reason="Xid 79: fell off the bus")
    world.add_node("a", [{}] * 6 + [{"fault": fault}, {"foreign_pids": [7]}])
    world.add_node("b", 8, model="A100")
    world.add_node(LONG_NODE, 2, model="L40S")
    for name in TWINS:  # 1 and 2
        world.submit(caller=ADA, name=name, gpus=1, node=[LONG_NODE])
    for name in (REVERSED, HEBREW):  # 3 and 4
        world.submit(caller=BOB, name=name, gpus=0.25, node=["a"])
    world.submit(caller=EVE, name="no-gpu", node=["a"])  # 5
    world.submit(caller=BOB, name="sweep", gpus="H100:1", array="0-9%2")  # 6
    world.exit(world.submit(caller=EVE, name="broken", node=["a"]), 3)
    world.exit(world.submit(caller=EVE, name="done", node=["a"]))
    notebook = {"project": "maps", "labels": {"team": "geo"}, "gpus": "H100:1"}
    flag_as_idle(world, world.submit(caller=EVE, name="notebook", **notebook))
    world.serve(caller=BOB, name="chat", gpus="A100:1", replicas=12, min_replicas=1)
    world.queue(caller=EVE, name="later", gpus="A100:2", start=f"+{2 * 3600 + 1800}s")
    world.queue(caller=ADA, name="paused", hold=True)
    for number in range(120):
        world.queue(caller=BOB if number % 6 else EVE, name=f"bulk-{number}", gpus="A100:8")
    world.loop.fleet.cordon(LONG_NODE, True, reason=f"new fans {REVERSED}")
    world.settle()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with stored_fleet(tmp_path_factory.mktemp("fleet"), fill) as site:
        site.eve_file = site.token("eve")
        site.eve = load_credentials(site.eve_file).token
        yield site


@pytest.fixture
def page(browser, fleet):
    """Signed in as eve, with no filter, on the list of running work."""
    browser.resize(*DESKTOP)
    browser.stay_signed_in(fleet.url, fleet.eve)
    browser.go("#/")
    browser.wait_for("#map .gpu")
    browser.wait_for("#lists", "no-gpu")
    yield browser
    assert browser.errors() == []


def names(page):
    return page.texts("#lists td.title")


def row_of(page, name):
    page.wait_for("#lists td.title", name)
    return next(row for row in page.texts("#lists tbody tr") if name in row)


def search(page, words):
    """Types the filter, and waits until it is applied."""
    page.type("#filter", "\ue009a\ue000" + words)  # Ctrl+A first
    script = "return new URLSearchParams(location.hash.slice(2)).get('q')"
    wait_until(lambda: page.run(script) == words)
    page.wait_for("#work:not([aria-busy])")


def lit(page):
    """How many GPUs the filter has left on the map."""
    return len(page.texts("#map .gpu:not(.dim)"))


def test_work_without_gpus_and_a_service_short_of_replicas_are_listed(page):
    assert "none" in row_of(page, "no-gpu")
    search(page, "chat")
    assert "8 of 12 ready" in row_of(page, "chat")


def test_the_queue_is_paged_in_the_order_of_gim_why(page, fleet):
    page.click("#tabs [value=waiting]")
    seen = []
    for number in (1, 2, 3):
        page.wait_for("#range", f"Page {number}")
        columns = (page.texts(f"#lists td{kind}") for kind in (":first-child", ".id", ".title"))
        seen += zip(*columns, strict=True)
        page.click("#next")
    bulk = [(int(place), key) for place, key, name in seen if name.startswith("bulk")]
    assert len({key for _, key in bulk}) == 120
    assert bulk == sorted(bulk)
    for place, key in (bulk[0], bulk[-1]):
        assert fleet.client().why(key).position == place

    page.reload()
    page.wait_for("#range", "Page 3")
    page.back()
    page.wait_for("#range", "Page 2")
    page.click("#previous")
    page.wait_for("#range", "Page 1")


def test_my_work_shows_all_of_one_owners_and_no_other(page):
    page.go("#/?view=waiting")
    page.click("#mine")
    wait_until(lambda: page.texts("#lists td.person") == ["eve"] * 21)
    assert page.address() == "#/?q=owner:eve&view=waiting"
    page.click("#mine")
    page.wait_for("#lists td.person", "bob")


def test_a_waiting_job_shows_its_start_time_and_its_gpus_model(page, fleet):
    page.go("#/?q=later&view=waiting")
    job = fleet.client(fleet.eve_file).show("later")
    start = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.spec.start_at))
    assert re.search(rf"2 A100.*{start}, in 2h \d+m", row_of(page, "later"))


def test_finished_work_shows_how_it_ended(page):
    page.click("#tabs [value=finished]")
    assert "failedexit code 3" in row_of(page, "broken")
    assert "succeeded" in row_of(page, "done")


def test_a_job_that_holds_idle_gpus_is_flagged_and_counted(page):
    assert "Holding idle GPUs1 " in page.texts("#totals .warning")
    page.click("#totals button:last-child")
    wait_until(lambda: names(page) == ["notebook"])
    assert "GPUs idle 2h" in row_of(page, "notebook")
    wait_until(lambda: lit(page) == 1)


@pytest.mark.parametrize(
    ("words", "listed", "gpus"),
    [
        ("100", 1, 0),  # An id, and no part of H100 or A100.
        ("6_1", ["sweep"], 1),
        ("6_7", ["sweep"], 0),
        ("is:held", ["paused"], 0),
        ("is:failed", ["broken"], 0),
        (TWINS[1], TWINS[1:], 1),
        ("project:maps", ["notebook"], 1),
        ("map", ["notebook"], 1),  # Part of a project.
        ("is:cordoned", TWINS, 2),
        ("label:team=geo", ["notebook"], 1),
        ("is:service", ["chat"], 8),
        ("model:l40s OWNER:" + LONG_OWNER, 2, 2),
        ("node:b", ["chat"], 8),
        ("is:quarantined", [], 1),
        ("is:foreign", [], 1),
        ("owner:ev", [], 0),
    ],
)
def test_the_filter_means_the_same_for_the_lists_and_the_map(page, words, listed, gpus):
    search(page, words)
    wait_until(lambda: listed in (names(page), len(names(page))))
    wait_until(lambda: lit(page) == gpus)


def test_the_filter_and_the_list_survive_a_reload_and_a_visit_to_a_workload(page):
    search(page, "is:held")
    page.wait_for("#lists", "paused")
    for leave in (page.reload, lambda: (page.click("#lists a"), page.back())):
        leave()
        page.wait_for("#lists", "paused")
        assert (names(page), page.run("return filter.value")) == (["paused"], "is:held")
    page.click("#to-usage")
    assert page.texts("#fleet, #filter") == []
    page.click("#to-fleet")
    assert page.address() == "#/?q=is:held&view=waiting"


def test_a_shared_link_leads_to_its_workload_after_signing_in(browser, fleet):
    browser.sign_in(f"{fleet.url}#/workloads/5", fleet.eve)
    browser.wait_for("#view", "no-gpu")


def test_an_address_that_names_nothing_shows_the_fleet(page):
    page.go("#/nowhere/%?view=%00&node=gone")
    page.wait_for("#lists", "no-gpu")
    assert page.texts("#details") == []


def test_rows_holders_and_events_lead_to_their_workloads(page):
    page.click("#lists a[href$='/5']")
    page.wait_for("#view", "no-gpu")
    page.go("#/?node=a")
    page.wait_for("#details", "sweep (6_1)")
    page.click("#details a[href$='/6_1']")
    page.wait_for("#view", "sweep")
    assert page.run("return document.activeElement.id") == "view"
    page.back()
    page.wait_for("#details", "sweep (6_1)")

    page.go("#/?q=bulk-119")
    page.wait_for("#events a", "bulk-119 (")
    page.click("#events a")
    page.wait_for("#view", "bulk-119")


def test_names_that_differ_only_at_the_end_are_shown_whole(page):
    assert set(TWINS) <= set(names(page))
    page.go(f"#/?node={LONG_NODE}")
    page.wait_for("#details")
    assert page.texts("#details a bdi") == TWINS


def test_no_name_reorders_what_stands_beside_it(page):
    for node, place in (("a", "#details a"), (LONG_NODE, "#details-facts")):
        page.go(f"#/?node={node}")
        page.wait_for(place, "report<U+202E>gpj.exe")
        assert "\u202e" not in page.run("return document.body.textContent")
    assert "report<U+202E>gpj.exe" in names(page)

    page.go("#/?node=a")
    page.wait_for("#details a", HEBREW)
    edges = """const [name, id] = document.querySelector("#details a[href$='/4']").childNodes;
        const digit = new Range();
        digit.setStart(id, 2), digit.setEnd(id, 3);
        return [name.getBoundingClientRect().right, digit.getBoundingClientRect().left]"""
    name_ends, id_begins = page.run(edges)
    assert name_ends < id_begins


def test_an_owner_looks_the_same_whoever_else_was_drawn_first(page):
    script = """const [owners, done] = arguments;
        import(`./owners.js?${owners}`)
            .then(({ swatch }) => done(owners.map((owner) => swatch(owner).outerHTML)))"""
    owners = ["nlp", "vision", "alice", "alex", "user1", "user2", "team-a", "team-b", LONG_OWNER]
    forwards, backwards = (
        page.call("/execute/async", script=script, args=[order]) for order in (owners, owners[::-1])
    )
    assert forwards == backwards[::-1]
    assert len(set(forwards)) == len(owners)


# Whatever sticks out of the window, or is cut off or scrolled away sideways.
CLIPPED = """const within = document.querySelector("dialog[open]") ?? fleet;
    const sticksOut = (e) => e.getBoundingClientRect().right > innerWidth;
    const clips = (e) => getComputedStyle(e).overflowX !== "visible";
    const isCut = (e) => e.scrollWidth > e.clientWidth + 1 && clips(e);
    return [within, ...within.querySelectorAll("*")]
        .filter((e) => e.checkVisibility() && (sticksOut(e) || isCut(e)))
        .map((e) => e.textContent.slice(0, 60))"""


@pytest.mark.parametrize("size", [PHONE, (768, 1024), (1024, 768), DESKTOP])
def test_nothing_is_cut_off_at_any_width(page, size):
    page.resize(*size)
    for address, text in (
        ("view=running", "no-gpu"),
        ("view=waiting", "bulk"),
        ("view=finished", "broken"),
        (f"node={LONG_NODE}", "new fans"),
    ):
        page.go(f"#/?{address}")
        page.wait_for("#lists, #details", text)
        assert (page.run(CLIPPED), page.scrolls_sideways()) == ([], False), address
    # Beside a long owner, a name could fit by running down the dialog one letter to a line.
    assert page.run("return document.querySelector('#details a').offsetWidth") > 200


def test_the_keyboard_reaches_a_list_a_workload_and_a_node_and_finds_its_way_back(page):
    def tab_to(text):
        for _ in range(40):
            page.press("Tab")
            if text in (page.focused() or ""):
                return
        raise AssertionError(f"Tab never reached {text}")

    page.run("filter.focus()")
    tab_to("Running")
    page.press("Enter")
    tab_to("no-gpu")
    page.press("Enter")
    page.wait_for("#view", "no-gpu")
    page.back()
    wait_until(lambda: page.focused() == "no-gpu")

    page.run("filter.focus()")
    tab_to(LONG_NODE)
    page.press("Enter")
    page.wait_for("#details", "new fans")
    page.press("Escape")
    assert (page.texts("#details"), LONG_NODE in page.focused()) == ([], True)


def test_the_focus_stays_on_a_row_that_moves_and_passes_on_from_one_that_goes(page, fleet):
    client = fleet.client()
    jobs = [client.submit(["true"], name=f"mover-{n}", gpus="A100:8").id for n in range(2)]
    page.go("#/?q=mover&view=waiting")
    wait_until(lambda: names(page) == ["mover-0", "mover-1"])
    page.run("document.querySelector(arguments[0]).focus()", f"#lists a[href$='/{jobs[1]}']")

    client.update(jobs[1], priority=5)
    wait_until(lambda: names(page) == ["mover-1", "mover-0"])
    assert page.focused() == "mover-1"
    client.cancel(jobs[1])
    wait_until(lambda: names(page) == ["mover-0"])
    assert page.focused() == "mover-0"
    client.cancel(jobs[0])
