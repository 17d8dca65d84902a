import random

from instance_manager.common.workloads.last_lines import LastLines


def last(data, count, piece):
    lines = LastLines(count)
    for start in reversed(range(0, len(data), piece)):
        if (found := lines.feed(start, data[start : start + piece])) is not None:
            return data[found:]
    return data


def test_it_agrees_with_splitting_at_newlines_wherever_the_pieces_are_cut():
    chance = random.Random(1)
    for _ in range(2_000):
        data = bytes(chance.choices(b"ab\n\n\r", k=chance.randrange(30)))
        count, piece = chance.randrange(8), chance.randrange(1, 12)
        lines = [line + b"\n" for line in data.split(b"\n")]
        lines[-1:] = [lines[-1][:-1]] if lines[-1] != b"\n" else []
        assert last(data, count, piece) == b"".join(lines[-count:] if count else [])


def test_a_long_progress_bar_gives_only_its_last_whole_redrawings():
    bar = b"".join(b"step %d\r" % step for step in range(100_000))
    shown = last(b"start\n" + bar + b"\ndone\n", 2, 4_096)
    assert shown.startswith(b"step ") and shown.endswith(b"step 99999\r\ndone\n")
    assert len(shown) < 9_000
