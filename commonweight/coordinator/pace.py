"""How fast each node is, and so how much it is given and for how long. No I/O: the time is handed in."""

import math
import statistics
from collections import OrderedDict
from typing import NamedTuple

from commonweight.protocol.ids import PeerId

BASE_SECONDS = 120  # to load a policy and cross the network
SLACK = 4
SLOWEST_SHARE = 1 / 4  # of the usual speed; a slower node gets no more time, or it could hold up a step for hours
UNKNOWN_TOKENS_PER_SECOND = 10.0

_BRISK_SHARE = 1 / 2
_SHORTEST_HORIZON_S = 30.0
_RECENT_NODES = 64
_MAX_NODES = 100_000


class _Lap(NamedTuple):
    tokens_per_second: float
    seconds: float


class Pace:
    """Tokens are counted at their cap, as that is all that is known when a lease is given."""

    def __init__(self) -> None:
        self._laps: OrderedDict[PeerId, _Lap] = OrderedDict()
        self._recent: dict[PeerId, _Lap] = {}
        self._usual = _Lap(0.0, 0.0)

    def record(self, node: PeerId, tokens: int, seconds: float, established: bool = True) -> float:
        """Returns the node's speed. One that was late is at most this fast, so it gets longer next time."""
        seconds = max(seconds, 1.0)
        self._laps[node] = _Lap(tokens / seconds, seconds)
        self._laps.move_to_end(node)
        if len(self._laps) > _MAX_NODES:
            self._laps.popitem(last=False)
        if established:  # or free keys could say what is usual
            self._recent.pop(node, None)
            self._recent[node] = self._laps[node]
            if len(self._recent) > _RECENT_NODES:
                del self._recent[next(iter(self._recent))]
            self._usual = _Lap(*map(statistics.median, zip(*self._recent.values(), strict=True)))
        return tokens / seconds

    def is_brisk(self, node: PeerId) -> bool:
        return self._speed(node) >= _BRISK_SHARE * self._usual.tokens_per_second

    def fair_load(self, node: PeerId) -> float:
        """The tokens that the node can make in twice the time that others take. That lets a load double each time."""
        if node not in self._laps or not self._recent:
            return math.inf  # its quota bounds it
        return self._speed(node) * max(2 * self._usual.seconds, _SHORTEST_HORIZON_S)

    def seconds_for(self, node: PeerId, tokens: int, longest_turn: int) -> int:
        speed = max(self._speed(node), SLOWEST_SHARE * self._usual.tokens_per_second)
        # However many turns run side by side, the longest goes one token at a time.
        return BASE_SECONDS + math.ceil(SLACK * tokens / speed + longest_turn / UNKNOWN_TOKENS_PER_SECOND)

    def _speed(self, node: PeerId) -> float:
        return self._laps[node].tokens_per_second if node in self._laps else UNKNOWN_TOKENS_PER_SECOND
