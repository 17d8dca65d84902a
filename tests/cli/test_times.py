import time

import pytest

from instance_manager.cli.times import local_zone_name, parse_past_time
from instance_manager.common.errors import InvalidInput


@pytest.fixture
def set_zone():
    with pytest.MonkeyPatch.context() as patch:
        yield lambda name: (patch.setenv("TZ", name), time.tzset())
    time.tzset()


@pytest.mark.parametrize(
    ("text", "ago"),
    [
        ("7d", 604_800),
        ("1w", 604_800),
        ("2 weeks ago", 1_209_600),
        ("1w1d", 691_200),
        ("2 hours ago", 7_200),
        ("-90m", 5_400),
        ("now-1h", 3_600),
        ("+1h", -3_600),
    ],
)
def test_a_duration_counts_back_from_now(text, ago):
    assert parse_past_time(text) == pytest.approx(time.time() - ago, abs=30)


def test_dates_are_local_unless_they_name_a_zone(set_zone):
    set_zone("Europe/Paris")

    assert parse_past_time("2030-04-01") - parse_past_time("2030-03-31") == 23 * 3_600
    assert parse_past_time("2030-01-31 09:00") == parse_past_time("2030-01-31T08:00Z")
    assert time.localtime(parse_past_time("Yesterday"))[3:6] == (0, 0, 0)
    assert parse_past_time("yesterday") < parse_past_time("today") <= time.time()
    assert parse_past_time("1970-01-01") == 1


@pytest.mark.parametrize("text", ["7", "0", "09:00:00", "2030-02-30", "last week", "7x", "nan"])
def test_what_is_not_a_time_is_refused(text):
    with pytest.raises(InvalidInput, match="is not a time"):
        parse_past_time(text)


def test_the_local_zone_is_named_by_its_setting_or_its_file(set_zone, tmp_path):
    set_zone("Asia/Tokyo")
    assert local_zone_name() == "Asia/Tokyo"

    (tmp_path / "localtime").symlink_to("/usr/share/zoneinfo/Europe/Paris")
    set_zone(f":{tmp_path}/localtime")
    assert local_zone_name() == "Europe/Paris"
