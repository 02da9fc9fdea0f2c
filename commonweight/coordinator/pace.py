"""Measures each node's speed, and decides how large a load it gets. No I/O: the time is passed in.

A node *straggles* if it is slow and has kept the others waiting. Slowness alone proves nothing, as a fast GPU with a
small load looks slow too. A straggler's load is cut to what it can finish along with the others, and if even one turn
is too much for that, it rests between leases. Its volunteer is told only once it has kept the others waiting a second
time, as once may be an engine's restart.
"""

import math
import statistics
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from commonweight.protocol.ids import PeerId

UNKNOWN_TOKENS_PER_SECOND = 10.0

_SLOWEST_SHARE = 1 / 4  # of the usual speed; a slower node gets no more time, or it could hold up a step for hours
_BRISK_SHARE = 1 / 2
_SHORTEST_HORIZON_S = 30.0
_STRAGGLING_LAP = 1.5  # times the usual one
_HOPELESS_LAP = 3.0
_LAPS_HELD_BACK = 16  # before it may try a larger load again
_REST_LAPS = 30
_LONGEST_REST_S = 3600.0
_RECENT_NODES = 64
_MAX_NODES = 100_000


class _Lap(NamedTuple):
    """One timing of a node: from a grant until it had finished everything that it held then."""

    tokens_per_second: float
    seconds: float


@dataclass
class _Straggler:
    """A node that kept others waiting at `since`, and has not been brisk after. It is held back for `laps_left`."""

    since: float
    confirmed: bool
    laps_left: int = _LAPS_HELD_BACK
    rests_until: float | None = None


class Pace:
    """Each node's last lap, and the usual one: the median over the established nodes here that were timed last.

    Tokens are counted at their cap, as that is all that is known when a lease is given.
    """

    def __init__(self) -> None:
        self._laps: OrderedDict[PeerId, _Lap] = OrderedDict()
        self._recent: dict[PeerId, _Lap] = {}
        self._usual = _Lap(0.0, 0.0)
        self._slowest_expected = 0.0
        self._stragglers: dict[PeerId, _Straggler] = {}

    @property
    def usual_lap_s(self) -> float:
        return self._usual.seconds or math.inf

    def record(self, node: PeerId, tokens: int, seconds: float, established: bool = True) -> float:
        """Record a lap, and return the node's speed. A late node is at most this fast, so it gets longer next time."""
        seconds = max(seconds, 1.0)
        self._laps[node] = _Lap(tokens / seconds, seconds)
        self._laps.move_to_end(node)
        if len(self._laps) > _MAX_NODES:
            self._stragglers.pop(self._laps.popitem(last=False)[0], None)
        if established:  # or free keys could say what is usual
            self._recent.pop(node, None)
            self._recent[node] = self._laps[node]
            if len(self._recent) > _RECENT_NODES:
                del self._recent[next(iter(self._recent))]
            self._find_usual()
        return tokens / seconds

    def leave(self, node: PeerId) -> None:
        """Stop comparing others with a node that has left. Its own speed is kept for when it comes back."""
        if self._recent.pop(node, None):
            self._find_usual()

    def review(self, node: PeerId, turns: int, now: float) -> None:
        """Decide whether the node straggles, by the lap just recorded, which ended a lease of `turns`."""
        lap, usual_s = self._laps[node], self._usual.seconds
        before = self._stragglers.pop(node, None)
        if self.is_brisk(node):
            return
        if lap.seconds > _STRAGGLING_LAP * usual_s:
            since = before.since if before else now
            straggler = self._stragglers[node] = _Straggler(since, confirmed=now - lap.seconds >= since)
            if before and before.laps_left and turns == 1 and lap.seconds > _HOPELESS_LAP * usual_s:
                straggler.rests_until = now + min(_REST_LAPS * lap.seconds, _LONGEST_REST_S)
        elif before:
            self._stragglers[node] = _Straggler(before.since, before.confirmed, max(before.laps_left - 1, 0))

    def is_brisk(self, node: PeerId) -> bool:
        """Whether the node has at least half the usual speed."""
        return self._speed(node) >= _BRISK_SHARE * self._usual.tokens_per_second

    def is_resting(self, node: PeerId, now: float) -> bool:
        straggler = self._straggler(node)
        return bool(straggler and straggler.rests_until and now < straggler.rests_until)

    def fair_load(self, node: PeerId) -> float:
        """Return the tokens that the node can sample in twice the usual lap, so that its load can double each time."""
        if node not in self._laps or not self._recent:
            return math.inf  # its quota bounds it
        if self._straggler(node):
            return self._speed(node) * self._usual.seconds
        return self._speed(node) * max(2 * self._usual.seconds, _SHORTEST_HORIZON_S)

    def expected_speed(self, node: PeerId) -> float:
        """Return the tokens per second that the node's deadlines assume."""
        return max(self._speed(node), self._slowest_expected)

    def warning_for(self, node: PeerId) -> str:
        """Return what a straggler's volunteer is told, or "" for any other node."""
        if not ((straggler := self._straggler(node)) and straggler.confirmed):
            return ""
        if straggler.rests_until:
            return (
                "This node can't keep up: one turn takes it far longer than others take for a whole lease. "
                "It gets little work while faster nodes are here."
            )
        return "This node is much slower than most in the run, so it gets smaller leases."

    def _straggler(self, node: PeerId) -> _Straggler | None:
        """Return the record of a node that is held back. None is while there are no others to keep waiting."""
        straggler = self._stragglers.get(node)
        return straggler if straggler and straggler.laps_left and self._recent.keys() - {node} else None

    def _find_usual(self) -> None:
        if self._recent:
            self._usual = _Lap(*map(statistics.median, zip(*self._recent.values(), strict=True)))
            self._slowest_expected = _SLOWEST_SHARE * self._usual.tokens_per_second
        else:  # slower nodes may come next, but a hoarder must not earn more time by being late
            self._usual = _Lap(0.0, 0.0)
            self._slowest_expected = min(self._slowest_expected, UNKNOWN_TOKENS_PER_SECOND)

    def _speed(self, node: PeerId) -> float:
        return self._laps[node].tokens_per_second if node in self._laps else UNKNOWN_TOKENS_PER_SECOND
