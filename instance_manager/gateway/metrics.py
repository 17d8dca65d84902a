"""Prometheus metrics. Requests add to plain numbers, which become metrics only when scraped."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

if TYPE_CHECKING:
    from instance_manager.gateway.balancing import Service

_BOUNDS: Final = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_LABELS: Final = ("service", "id")


class Counts:
    """What has become of one service's requests."""

    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.errors: Counter[str] = Counter()
        self.first_bytes = [0] * (len(_BOUNDS) + 1)
        self.first_byte_seconds = 0.0

    def first_byte(self, seconds: float) -> None:
        self.first_bytes[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self.first_byte_seconds += seconds


@dataclass(frozen=True)
class Scrape:
    """A Prometheus collector of these services, and perhaps of the requests that reached none."""

    services: "list[Service]"
    unrouted: Counts | None

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "gim_gateway_requests", "Requests that have ended.", labels=(*_LABELS, "code")
        )
        errors = CounterMetricFamily(
            "gim_gateway_errors",
            "Requests that the gateway refused, or that broke off.",
            labels=(*_LABELS, "reason"),
        )
        first_byte = HistogramMetricFamily(
            "gim_gateway_first_byte_seconds",
            "From a request's headers to the first byte of its reply's body.",
            labels=_LABELS,
        )
        in_flight = GaugeMetricFamily(
            "gim_gateway_in_flight", "Requests that replicas have.", labels=_LABELS
        )
        waiting = GaugeMetricFamily(
            "gim_gateway_waiting", "Requests that wait for a replica.", labels=_LABELS
        )
        counted = {("", ""): self.unrouted} if self.unrouted else {}
        for service in self.services:
            labels, counts = (service.route.name, service.route.id), service.counts
            counted[labels] = counts
            in_flight.add_metric(labels, service.in_flight.value)
            waiting.add_metric(labels, service.waiting.value)
            totals = itertools.accumulate(counts.first_bytes)
            buckets = list(zip([*(str(float(b)) for b in _BOUNDS), "+Inf"], totals, strict=True))
            first_byte.add_metric(labels, buckets, counts.first_byte_seconds)
        for labels, counts in counted.items():
            for status, count in counts.statuses.items():
                requests.add_metric((*labels, str(status)), count)
            for reason, count in counts.errors.items():
                errors.add_metric((*labels, reason), count)
        yield from (requests, errors, first_byte, in_flight, waiting)
