import random

import pytest

from instance_manager.state.ledger.compaction import EXACT_SECONDS, KEPT_SECONDS, compact_ledger
from instance_manager.state.ledger.pages import PageKey, post
from instance_manager.state.ledger.report import usage_report
from instance_manager.state.tables import LEDGER_INBOX, LEDGER_INDEX, LEDGER_PAGES
from instance_manager.state.transactions import commit_transactions
from instance_manager.v1.queue_service_pb2 import GetUsageReportRequest
from tests.support.usage import held, jump, report_of

HOUR, DAY = 3_600, 86_400
START = 300 * HOUR


@pytest.fixture
def spans(world):
    """Three days of short jobs and a few long ones, all still in the inbox."""
    world.settle()
    draw, made = random.Random(0), []
    for number in range(3_000):
        start = START + number * 86 + draw.random()
        seconds = draw.uniform(1, 900) if number % 500 else 2 * DAY
        subject = (draw.choice("ab"), "", "H100", "", False)
        made.append((subject, start, start + seconds, seconds, seconds, seconds / 2))
    for first in range(0, len(made), 30):
        world.storage.commit(post(made[first : first + 30], str(first)))
    world.clock.now = START + 6 * DAY
    return made


def compact(world, after=0):
    jump(world, after)
    for _ in range(4):
        jump(world, 30)


def expected(spans, since, until):
    sums = dict.fromkeys("ab", 0)
    for (user, *_), start, end, *_ in spans:
        sums[user] += max(0, min(end, until) - max(start, since))
    return pytest.approx(sums, abs=0.001)


def stored_bytes(world):
    return sum(len(entry.value) for entry in world.storage.get_all(LEDGER_PAGES.name)[0].values())


def test_merged_pages_give_the_same_figures_to_the_second(world, spans):
    since, until = START + DAY + 17, START + DAY + 4_321
    assert held(world, "user", since=since, until=until) == expected(spans, since, until)

    compact(world)
    compact(world, after=EXACT_SECONDS - 6 * DAY)

    assert not world.storage.get_all(LEDGER_INBOX.name)[0]
    assert len(world.storage.get_all(LEDGER_PAGES.name)[0]) == 4
    assert held(world, "user", since=since, until=until) == expected(spans, since, until)


def test_old_pages_shrink_and_stay_exact_to_the_hour(world, spans):
    compact(world)
    before, since, until = stored_bytes(world), START + 5 * HOUR, START + 47 * HOUR

    compact(world, after=EXACT_SECONDS + DAY)

    assert stored_bytes(world) < before / 10
    assert held(world, "user", since=since, until=until) == expected(spans, since, until)
    for row in report_of(world).gpus:
        assert row.busy_gpu_seconds == pytest.approx(row.held_gpu_seconds / 2)


def test_expired_pages_are_deleted_and_the_report_says_so(world, spans):
    compact(world)
    compact(world, after=KEPT_SECONDS)

    assert stored_bytes(world) == 0
    assert report_of(world).complete_since == pytest.approx(max(s[2] for s in spans), abs=1)


def test_a_round_that_two_servers_decide_lands_once(world, spans):
    snapshot, now = world.snapshot, world.clock.now
    rounds = [compact_ledger(world.storage, now) for _ in range(2)]

    assert [commit_transactions(world.storage, snapshot, each) for each in rounds] == [1, 0]


def test_a_report_starts_again_if_pages_are_merged_under_it(world, spans):
    stale, late = world.snapshot, (("a", "", "H100", "", False), START, START + 9, 9, 0, 0)
    world.storage.commit(post([late], "late"))
    compact(world)
    snapshots = [world.snapshot, stale]

    report = usage_report(world.storage, snapshots.pop, world.clock.now, GetUsageReportRequest())

    assert not snapshots
    sums = {row.user: row.held_gpu_seconds for row in report.gpus}
    assert sums == expected([*spans, late], 0, world.clock.now)


def test_a_report_reads_only_the_pages_of_its_period(world, spans, monkeypatch):
    compact(world)
    read, asked = world.storage.read, []
    monkeypatch.setattr(world.storage, "read", lambda wanted: asked.append(wanted) or read(wanted))

    report_of(world, since=START, until=START + HOUR)

    assert sum(len(wanted.get(LEDGER_PAGES.name, ())) for wanted in asked) == 2


def test_a_damaged_page_is_reported_as_missing_and_holds_up_nothing(world, spans):
    compact(world)
    key = min(world.storage.get_all(LEDGER_INDEX.name)[0], key=lambda k: PageKey.parse(k).end)
    world.storage.update(LEDGER_PAGES.name, key, b"\xff")
    before = stored_bytes(world)

    compact(world, after=EXACT_SECONDS + DAY)

    assert stored_bytes(world) < before / 10
    assert report_of(world).complete_since == PageKey.parse(key).end
