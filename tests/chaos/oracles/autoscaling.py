"""An autoscaled service's count follows its requests, and is held while they are not known."""

import math
from collections import Counter, defaultdict

from tests.chaos.timeline import MOST_SKEW

# As the manual gives them: how long a report counts, and the time over which load is averaged.
_REPORT_SECONDS, _BURST_SECONDS = 5, 10


class Autoscaling:
    """A count is judged as of the time at which it was decided, as its commit may come late."""

    def __init__(self, world):
        self._world, self._timeline, self._fail = world, world.timeline, world.timeline.fail
        self._requested_at = defaultdict(list)  # by service
        self.term_began_at = 0
        self._reports = []  # each one's time, gateway and requests by service

    def requested(self, service_id):
        self._requested_at[service_id].append(self._timeline.now)

    def reported(self, gateway, requests):
        self._reports.append((self._timeline.now, gateway, requests))

    def committed(self, before):
        for service in self._world.records.changed:
            old = before.workloads.get(service.id)
            if old and service.spec.HasField("autoscale"):
                self._check_count(old.spec.replicas, service)

    def send_served_callers_away(self, spec):
        gateways = self._world.gateways
        load = gateways.requests * len(gateways.running)
        if spec.replicas >= min(load / spec.autoscale.target, spec.autoscale.max):
            gateways.requests = 0

    def leftovers(self, spec):
        """The callers stay until the count covers them. It must then fall to the minimum."""
        gateways = self._world.gateways
        if not gateways.running:
            self._timeline.note("count held with no gateway", spec.name)
        elif gateways.requests or spec.replicas != spec.autoscale.min:
            yield f"{spec.name} has a count of {spec.replicas} for {gateways.requests} requests"

    def _check_count(self, old, service):
        spec, at = service.spec, service.last_scaling.at
        if (count := spec.replicas) == old:
            return
        if not spec.autoscale.min <= count <= spec.autoscale.max:
            self._fail(f"{spec.name} was scaled to {count}, which is outside its limits")
        if not self._reports_before(at, _REPORT_SECONDS):
            self._fail(f"{spec.name} was scaled with no gateway reporting")
        if count > old:
            self._timeline.note("scaled up" if old else "scaled from zero", spec.name, count)
            self._check_rise(service, at)
        else:
            self._timeline.note("scaled down" if count else "scaled to zero", spec.name, count)
            self._check_fall(service, at)
        if self._timeline.counts["term began"] > 1:
            self._timeline.note("scaled by a later leader", spec.name)

    def _check_rise(self, service, at):
        spec, peaks = service.spec, Counter()
        for _, gateway, requests in self._reports_before(at, _REPORT_SECONDS + _BURST_SECONDS):
            peaks[gateway] = max(peaks[gateway], requests.get(service.id, 0))
        if spec.replicas > math.ceil(peaks.total() / spec.autoscale.target):
            self._fail(f"{spec.name} was scaled to {spec.replicas} for {peaks.total()} requests")

    def _check_fall(self, service, at):
        """No run keeps up a low load for five minutes, so only `idle_after` lowers a count."""
        # The leader cannot know of a gateway whose record the store has lost.
        if self._timeline.counts["store failover"]:
            return
        since = at - service.spec.autoscale.idle_after_seconds + MOST_SKEW
        until = at - _REPORT_SECONDS - MOST_SKEW
        if self.term_began_at > since:
            self._fail(f"{service.spec.name} was scaled down by a leader that was too new to know")
        if any(since < moment < until for moment in self._requested_at[service.id]):
            self._fail(f"{service.spec.name} was scaled down, though it had requests")

    def _reports_before(self, at, seconds):
        since, until = at - seconds - MOST_SKEW, at + MOST_SKEW
        return [report for report in self._reports if since <= report[0] <= until]
