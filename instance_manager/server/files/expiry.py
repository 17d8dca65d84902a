"""Deciding which of an owner's trees and chunks to delete. It is pure.

No two clocks are compared. An object's age is the time for which leaders have watched it stay
unreferenced and unwritten, so a clock that jumps, or a server that is down, adds nothing to it.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple


class Age(NamedTuple):
    """For how long something has been seen with this time of modification."""

    modified: float
    seconds: float


Ages = Mapping[str, Age]


class Holdings(NamedTuple):
    """One owner's objects, by key, and what stands in the way of deleting them."""

    # With their times of modification.
    trees: Mapping[str, float]
    chunks: Mapping[str, float]
    # The trees that records name.
    referenced: Collection[str]
    # The chunks of the referenced trees, or None if one of those could not be read.
    needed: Collection[str] | None
    # The chunks of each other tree that could be read.
    contents: Mapping[str, Collection[str]]
    # The attempts that owe kept files.
    debts: Collection[str]


class Expiry(NamedTuple):
    """What to delete, the trees first, and the ages to give to the next decision."""

    trees: list[str]
    chunks: list[str]
    ages: Ages


def aged(before: Ages, seen: Mapping[str, float], step: float) -> dict[str, Age]:
    """What is new, or was written again, starts from nothing."""
    ages = {}
    for key, modified in seen.items():
        old = before.get(key)
        ages[key] = Age(modified, old.seconds + step if old and old.modified == modified else 0)
    return ages


def plan_expiry(holdings: Holdings, before: Ages, step: float, wait: float) -> Expiry:
    """`step` is the time since the decision that gave `before`."""
    trees = {key: at for key, at in holdings.trees.items() if key not in holdings.referenced}
    needed = holdings.chunks if holdings.needed is None else holdings.needed
    chunks = {key: at for key, at in holdings.chunks.items() if key not in needed}
    ages = aged(before, trees | chunks, step)
    # Whatever came after a debt may be its payment. A new debt may be as old as the last decision.
    debts = {key: Age(0, before.get(key, Age(0, 0)).seconds + step) for key in holdings.debts}
    least = max([wait, *(debt.seconds for debt in debts.values())])

    due = {key for key, age in ages.items() if age.seconds > least}
    staying = trees.keys() - due
    if staying <= holdings.contents.keys():
        # A tree that stays must stay whole, as a submit may yet name it.
        loose = (due & chunks.keys()).difference(*(holdings.contents[key] for key in staying))
    else:
        loose = set()
    return Expiry(sorted(due & trees.keys()), sorted(loose), ages | debts)
