import pytest

from instance_manager import InvalidInput
from instance_manager.common.trees.kept_paths import kept_paths


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["./out/", "out//a", "out-2", "out"], ["out", "out-2"]),
        (["a", "."], ["."]),
        (["run[1]/last.pt"], ["run[1]/last.pt"]),
    ],
)
def test_paths_are_made_plain_and_overlaps_are_dropped(given, expected):
    assert kept_paths(given) == expected


@pytest.mark.parametrize("path", ["", "/out", "..", "a/../b", "~/out", "*.pt", "$RUN", "a\nb"])
def test_a_path_that_could_lead_outside_or_would_not_be_expanded_is_refused(path):
    with pytest.raises(InvalidInput, match="cannot keep"):
        kept_paths([path])


def test_very_deep_and_very_many_paths_are_answered():
    many = [f"b/{number:05}" for number in range(10_000)]
    assert kept_paths([deep := "a" + "/a" * 200_000, f"{deep}/b", *many]) == [deep, *many]
