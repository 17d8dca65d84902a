"""What kind of run a seed gives."""

from typing import NamedTuple

from tests.chaos import faults, special_work, users


class Scenario(NamedTuple):
    """Each run has only a few kinds of fault and of special work, so that rare pairs meet often."""

    faults: list  # names of methods of Faults
    acts: list  # names of methods of SpecialUsers
    # Without an election, two control loops run at once and nothing fences them.
    has_election: bool
    has_quotas: bool
    # Such a run is long enough for finished work to be purged while faults still strike.
    has_purges: bool
    has_gateway: bool


def draw_scenario(dice):
    return Scenario(
        has_gateway=dice.random() < 0.4,
        faults=dice.sample(faults.KINDS, dice.randint(2, 8)),
        acts=[*users.USUAL_ACTS, *dice.sample(special_work.SPECIAL_ACTS, 3) * 2],
        has_election=dice.random() < 0.85,
        has_quotas=dice.random() < 0.4,
        has_purges=dice.random() < 0.12,
    )
