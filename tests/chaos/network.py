"""Streams between agents and servers."""

LATENCY = 0.001, 0.03
# How long an end takes to notice that the other has fallen silent.
KEEPALIVE = 2, 10


class End:
    """One end of a stream. `receive` is given each message, and None when the stream has ended."""

    def __init__(self, world, thread, receive):
        self._world, self._timeline = world, world.timeline
        self._thread, self.receive = thread, receive
        self.peer = None
        self.is_open, self._is_cut = True, False
        self._last_arrival = 0

    def send(self, message, in_order=False):
        if self._is_cut or not self.is_open:
            return None
        timeline, peer = self._timeline, self.peer
        delay = max(timeline.dice.uniform(*LATENCY), self._last_arrival - timeline.now + 1e-6)
        self._last_arrival = timeline.now + delay
        if in_order or timeline.now >= self._world.faults.disorder_until:
            return timeline.after(delay, peer._arrive, message, on=peer._thread)
        copies = timeline.dice.choice([1, 1, 2])
        timeline.note("message duplicated" if copies > 1 else "message late")
        for _ in range(copies):
            timeline.within(delay, delay + 4, peer._arrive, message, on=peer._thread)
        # gRPC mixes messages up only across reconnections, and each of those resends the state.
        return timeline.within(5, 8, self.hang_up)

    def hang_up(self):
        if self.is_open:
            self.send(None, in_order=True)
            self.is_open = False
            self._timeline.after(0, self.receive, None, on=self._thread)

    def cut(self):
        """Nothing more gets through, and each end finds that out in its own time."""
        for end in (self, self.peer):
            end._is_cut = True
            self._timeline.within(*KEEPALIVE, end.hang_up)

    def _arrive(self, message):
        if self.is_open:
            self.is_open = message is not None
            self.receive(message)


def connect(one, other):
    one.peer, other.peer = other, one
