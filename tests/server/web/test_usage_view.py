"""The page's view of usage, in headless Chromium, over a store with a history."""

import datetime
from zoneinfo import ZoneInfo

import pytest

from instance_manager import Server, open_storage
from instance_manager.common.credentials import load_credentials
from instance_manager.common.paths import default_store
from instance_manager.controller.commands.auth import Caller
from instance_manager.v1.readings_pb2 import UsageSummary
from tests.support.browser import DESKTOP, PHONE
from tests.support.cloud import CloudWorld, pool
from tests.support.usage import jump
from tests.support.waiting import wait_until

ZONE = "Asia/Kolkata"
LONG_OWNER = "firstname.lastname@research.example.org"
SMALL_USERS = 30
FIRST_DAY = datetime.datetime.now(ZoneInfo(ZONE)).date() - datetime.timedelta(days=10)
SECOND_DAY = FIRST_DAY + datetime.timedelta(days=1)
EACH_COLOUR_IS_DRAWN = """const canvas = document.querySelector(".daily canvas"), seen = new Set();
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    for (let at = 0; at < data.length; at += 4)
        seen.add(`rgb(${data[at]}, ${data[at + 1]}, ${data[at + 2]})`);
    return [...document.querySelectorAll(".key .sample")]
        .every((sample) => seen.has(getComputedStyle(sample).backgroundColor))"""


def run_jobs(world, hours, jobs):
    """Each job is an owner, a project, a count of GPUs and their mean use, if it was measured."""
    ids = [
        world.queue(caller=Caller(owner, is_admin=False), project=project, gpus=gpus)
        for owner, project, gpus, _ in jobs
    ]
    world.settle()
    jump(world, seconds := hours * 3600)
    for workload_id, (*_, percent) in zip(ids, jobs, strict=True):
        if percent is not None:
            usage = UsageSummary(sampled_seconds=seconds, gpu_sampled_seconds=seconds)
            usage.mean_gpu_percent = percent
            world.attempts["a"][world.attempts_of(workload_id).pop()].usage.CopyFrom(usage)
        world.end_attempt(world.attempts_of(workload_id).pop(), 0)
    world.settle()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its history begins an hour before midnight in ZONE, which is no midnight in UTC."""
    folder = tmp_path_factory.mktemp("usage")
    with open_storage(default_store(folder)) as storage:
        world = CloudWorld(storage=storage)
        start = datetime.datetime.combine(FIRST_DAY, datetime.time(23), ZoneInfo(ZONE))
        world.clock.now = start.timestamp()
        world.restart()
        world.add_node("a", 64)
        large = [("ada", "nlp", 8, 75), (LONG_OWNER, "cv", 4, 0), ("old", "cv", 2, None)]
        run_jobs(world, 3, large)
        run_jobs(world, 1, [(f"user{n}", "class", 1, 50) for n in range(SMALL_USERS)])
        world.reconfigure(pool(price_per_hour=0.3, min_machines=1), pool("free", min_machines=1))
        jump(world, 100 * 3600)
        world.reconfigure()
        world.skip(60)
    with Server(folder, web="127.0.0.1:0") as server:
        yield server


@pytest.fixture
def page(browser, server):
    if browser.texts("#sign-out"):
        browser.reload()
    else:
        browser.devtools("Emulation.setTimezoneOverride", timezoneId=ZONE)
        browser.sign_in(server.web_url, load_credentials(server.admin_credentials).token)
    browser.resize(*DESKTOP)
    browser.go("#/usage")
    browser.wait_for(".daily canvas")
    yield browser
    assert browser.errors() == []  # A breach of the Content-Security-Policy would be among them.


def rows(page):
    script = """return [...document.querySelectorAll(".totals tbody tr")]
        .map((row) => [...row.cells].map((cell) => cell.textContent))"""
    return page.run(script)


def test_usage_is_charted_and_listed_by_user_and_by_the_viewers_days(page):
    assert rows(page)[:3] == [
        ["ada", "24.0", "24.0", "18.0", "75%"],
        [LONG_OWNER, "12.0", "12.0", "0.0", "0%"],
        ["old", "6.0", "0.0", "unknown", "unknown"],
    ]
    legend = page.texts(".key li")
    assert (len(legend), legend[0], legend[-1]) == (8, "ada24.0", "26 other users26.0")
    assert f"complete from {FIRST_DAY} 23:00:00. Earlier use" in page.texts(".overview p")[0]

    assert page.texts(".machines td") == ["burst", "100.0", "30.00", "free", "100.0", "unknown"]
    assert page.texts(".figures dd")[-1] == "at least 30.00"

    page.click(".totals [value=Day]")
    assert [row[:2] for row in rows(page)] == [[str(SECOND_DAY), "58.0"], [str(FIRST_DAY), "14.0"]]
    page.resize(*PHONE)
    page.click(".totals [value=User]")
    assert not page.scrolls_sideways()


@pytest.mark.slow
def test_one_users_busy_and_idle_hours_are_shown_and_unknown_is_not_zero(page):
    page.click(".daily [value='Busy and idle']")
    wait_until(lambda: page.run(EACH_COLOUR_IS_DRAWN))
    for user, hours in (("ada", ["18.0", "6.0", "0.0"]), ("old", ["unknown", "unknown", "6.0"])):
        page.click(f"[name=user] [value={user}]")
        assert page.texts(".key b") == hours


@pytest.mark.slow
def test_a_period_is_chosen_from_the_list_or_by_its_days(page):
    enter = """const input = document.querySelector(`[name=${arguments[0]}]`);
        input.value = arguments[1]; input.dispatchEvent(new Event("input"))"""
    page.click("[name=period] option")
    page.wait_for(".nothing", "No GPUs were held in this period.")
    page.run(enter, "to", str(FIRST_DAY))
    page.wait_for(".usage [role=alert]", "a last day that is not before it")
    assert page.texts(".figures") == []
    page.run(enter, "from", str(FIRST_DAY))
    wait_until(lambda: page.texts(".figures dd")[:2] == ["14.0", "6.0"])


@pytest.mark.slow
def test_the_period_and_the_user_are_in_the_address(page):
    page.go(f"#/usage?from={FIRST_DAY}&to={FIRST_DAY}&user=ada")
    wait_until(lambda: page.texts(".figures dd")[:2] == ["8.0", "6.0"])
    page.click("[name=period] option:nth-child(5)")
    page.click("[name=user] [value=old]")
    assert page.address() == "#/usage?period=last-90-days&user=old"
    page.reload()
    wait_until(lambda: page.texts(".figures dd")[:2] == ["6.0", "unknown"])
    assert page.run("return document.querySelector('[name=period]').value") == "Last 90 days"

    page.go("#/usage?from=soon&period=never")
    page.wait_for(".usage [role=alert]", "Choose a first day")
