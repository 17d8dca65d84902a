"""The two chains of scorers: where to place a replica, and which replicas to keep."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

import numpy as np

from instance_manager.common.errors import InvalidInput
from instance_manager.scheduler.placement import builtin_scorers
from instance_manager.scheduler.placement.candidates import CandidateSet
from instance_manager.scheduler.placement.plugin_faults import check_names, name_faults
from instance_manager.scheduler.placement.scorer import (
    ChainedScorer,
    Scorer,
    StrictScorer,
    chained,
    first_highest,
    total_scores,
)
from instance_manager.scheduler.placement.strategies import (
    EVEN,
    SMALLEST,
    STRATEGIES,
    FastPath,
    Strategy,
    even_strategy,
    smallest_strategy,
    strategy_name,
)
from instance_manager.scheduler.resources.node_table import Floats
from instance_manager.state.specs import prefers_cached
from instance_manager.v1.workload_pb2 import WorkloadSpec

# The names that users' scorers may not take. In the config, `scale_down_total` is taken too.
BUILT_IN_PLACING: Final = ("placement", "locality")
BUILT_IN_KEEPING: Final = ("status", "offload", "placement", "total")


@dataclass(frozen=True, kw_only=True)
class Maxima:
    """The most that each built-in scorer can give. 0 switches one off."""

    placement: float = 100
    locality: float = 5
    scale_down_status: float = 100
    scale_down_offload: float = 10
    scale_down_placement: float = 1
    # If set, scale-down totals are rescaled so that the best possible is this.
    scale_down_total: float | None = None


def placing_scorers(given: Iterable[Scorer]) -> tuple[ChainedScorer, ...]:
    """A bad name gets only a warning, as the first release took any."""
    scorers = tuple(map(chained, given))
    for fault in name_faults("scorer", [scorer.name for scorer in scorers], BUILT_IN_PLACING):
        warnings.warn(fault, RuntimeWarning, stacklevel=3)
    return scorers


def keeping_scorers(given: Iterable[Scorer]) -> tuple[ChainedScorer, ...]:
    scorers = tuple(chained(StrictScorer(*scorer)) for scorer in given)
    check_names("scale-down scorer", [scorer.name for scorer in scorers], BUILT_IN_KEEPING)
    for name, maximum, _ in scorers:
        if not 0 <= maximum < math.inf:
            raise InvalidInput(f"the scorer {name!r} has the maximum {maximum}; give it 0 or more")
    return tuple(scorer._replace(name=f"scale_down_{scorer.name}") for scorer in scorers)


class Scoring:
    """Builds and runs the chains of scorers for one scheduler, and holds its strategies."""

    def __init__(
        self,
        maxima: Maxima,
        extra: tuple[ChainedScorer, ...] = (),
        fast_paths: bool = True,
        extra_keeping: tuple[ChainedScorer, ...] = (),
    ) -> None:
        self._maxima, self._extra, self._extra_keeping = maxima, extra, extra_keeping
        self.strategies = {name: make() for name, make in STRATEGIES.items()}
        self.strategies[EVEN] = even_strategy()
        self.strategies[SMALLEST] = smallest_strategy()
        # The scorers that have failed in this cycle.
        self.problems: dict[str, str] = {}
        # Each scorer's points for the place that was chosen last.
        self.last_scores: tuple[tuple[str, float], ...] = ()
        self.full_score = (("placement", float(maxima.placement)),)
        # A strategy's fast paths hold only while no other scorer counts.
        self._has_fast_paths = fast_paths and maxima.placement > 0 and not extra

    def strategy(self, spec: WorkloadSpec) -> Strategy:
        return self.strategies[strategy_name(spec)]

    def placing_chain(self, spec: WorkloadSpec) -> list[ChainedScorer]:
        chain = [ChainedScorer("placement", self._maxima.placement, self.strategy(spec).score)]
        if prefers_cached(spec):
            chain.append(ChainedScorer("locality", self._maxima.locality, builtin_scorers.locality))
        return [*chain, *self._extra]

    def has_fast_paths(self, spec: WorkloadSpec) -> bool:
        """Whether the strategy's fast paths may place this work, as no other scorer counts."""
        local = self._maxima.locality > 0 and prefers_cached(spec)
        return self._has_fast_paths and not local

    def fast_path(self, strategy: str) -> FastPath | None:
        """The strategy's fast path, if it has one that may place work which names no artifact."""
        return self.strategies[strategy].fast_path if self._has_fast_paths else None

    def keeping_chain(self, spec: WorkloadSpec) -> list[ChainedScorer]:
        return [
            ChainedScorer("status", self._maxima.scale_down_status, builtin_scorers.status),
            ChainedScorer("offload", self._maxima.scale_down_offload, builtin_scorers.offload),
            ChainedScorer(
                "placement", self._maxima.scale_down_placement, self.strategy(spec).score
            ),
            *self._extra_keeping,
        ]

    def best(self, candidates: CandidateSet) -> int:
        """The position of the place to take."""
        chain = [scorer for scorer in self.placing_chain(candidates.spec) if scorer.maximum > 0]
        each = [total_scores([scorer], candidates, self.problems) for scorer in chain]
        totals = sum(each, np.zeros(len(candidates)))
        if self.strategy(candidates.spec).new_nodes_first:
            used = candidates.own.uses[candidates.columns[:, 0]] > 0
            if not used.all():
                totals[used] = -np.inf
        best = first_highest(totals)
        self.last_scores = tuple((s.name, float(p[best])) for s, p in zip(chain, each, strict=True))
        return best

    def note_full_score(self) -> None:
        """Record the scores of a place that a fast path chose, and so no scorer saw."""
        self.last_scores = self.full_score

    def worth_keeping(self, replicas: CandidateSet) -> Floats:
        chain = self.keeping_chain(replicas.spec)
        return total_scores(chain, replicas, self.problems, self._maxima.scale_down_total)
