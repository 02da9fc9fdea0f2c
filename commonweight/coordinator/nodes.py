"""Which nodes are here. No I/O: the time is handed in.

How fast each node is, and so how much it is given and for how long. No I/O: the time is handed in.

A node *straggles* if it is slow and has kept the others waiting. Slowness alone proves nothing, as a fast GPU with a
small load looks slow too. A straggler's load is cut to what it can finish along with the others, and if even one turn
is too much for that, it rests between leases.

Makes redraws cost time. No I/O: the time is handed in.

A turn that comes to nothing is leased again with a new seed, so a node could hold back results that it dislikes, and
even the smallest quota would not stop it. Such turns run up a debt instead, which only accepted work pays off.
"""

import math
import statistics
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.messages import Ask

SILENCE_S = 30.0
MAX_NODES = 100_000


BASE_SECONDS = 120  # to load a policy and cross the network
SLACK = 4
SLOWEST_SHARE = 1 / 4  # of the usual speed; a slower node gets no more time, or it could hold up a step for hours
UNKNOWN_TOKENS_PER_SECOND = 10.0

_BRISK_SHARE = 1 / 2
_SHORTEST_HORIZON_S = 30.0
_STRAGGLING_LAP = 1.5  # times the usual one
_HOPELESS_LAP = 3.0
_LAPS_HELD_BACK = 16  # before it may try a larger load again
_REST_LAPS = 30
_LONGEST_REST_S = 3600.0
_RECENT_NODES = 64
_MAX_NODES = 100_000


FREE_TURNS = 16
SECONDS_PER_TURN = 0.125
MAX_SECONDS = 60.0
ACCEPTED_PER_WASTED = 10


@dataclass(slots=True)
class NodeState:
    """What a node last said of itself, and how fast it last was."""

    name: str = ""
    engine: str = ""
    policies: tuple[Cid, ...] = ()
    tokens_per_second: float = 0.0
    heard_at: float = 0.0
    has_asked: bool = False


class Nodes:
    def __init__(self) -> None:
        self._visitors: OrderedDict[PeerId, NodeState] = OrderedDict()  # the longest silent first

    def __contains__(self, node: PeerId) -> bool:
        return node in self._visitors

    def __len__(self) -> int:
        """With those that have said hello and are still starting, who should hear of the run's end too."""
        return len(self._visitors)

    def __iter__(self) -> Iterator[tuple[PeerId, NodeState]]:
        return ((node, visitor) for node, visitor in self._visitors.items() if visitor.has_asked)

    def expect(self, node: PeerId, now: float) -> NodeState:
        visitor = self._visitors.setdefault(node, NodeState())
        self.hear(node, now)
        if len(self._visitors) > MAX_NODES:
            self._visitors.popitem(last=False)
        return visitor

    def enter(self, node: PeerId, ask: Ask, now: float) -> None:
        visitor = self.expect(node, now)
        visitor.name, visitor.engine, visitor.policies = ask.name, ask.engine, tuple(ask.policies)
        visitor.has_asked = True

    def hear(self, node: PeerId, now: float) -> None:
        """Any request counts: delivering many results over a slow link can take longer than the silence allowed."""
        if visitor := self._visitors.get(node):
            visitor.heard_at = now
            self._visitors.move_to_end(node)

    def note_speed(self, node: PeerId, tokens_per_second: float) -> None:
        if visitor := self._visitors.get(node):
            visitor.tokens_per_second = tokens_per_second

    def remove(self, node: PeerId) -> None:
        self._visitors.pop(node, None)

    def remove_silent(self, now: float) -> None:
        while self._visitors and now - next(iter(self._visitors.values())).heard_at >= SILENCE_S:
            self._visitors.popitem(last=False)


class _Lap(NamedTuple):
    tokens_per_second: float
    seconds: float


@dataclass
class _Straggler:
    laps_left: int
    rests_until: float | None = None


class Pace:
    """Tokens are counted at their cap, as that is all that is known when a lease is given."""

    def __init__(self) -> None:
        self._laps: OrderedDict[PeerId, _Lap] = OrderedDict()
        self._recent: dict[PeerId, _Lap] = {}
        self._usual = _Lap(0.0, 0.0)
        self._stragglers: dict[PeerId, _Straggler] = {}

    def record(self, node: PeerId, tokens: int, seconds: float, established: bool = True) -> float:
        """Returns the node's speed. One that was late is at most this fast, so it gets longer next time."""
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
            self._usual = _Lap(*map(statistics.median, zip(*self._recent.values(), strict=True)))
        return tokens / seconds

    def review(self, node: PeerId, turns: int, now: float) -> None:
        """Decide whether the node straggles, by the lap just recorded, which ended a lease of `turns`."""
        lap, usual_s = self._laps[node], self._usual.seconds
        before = self._stragglers.pop(node, None)
        if self.is_brisk(node):
            return
        if before and turns == 1 and lap.seconds > _HOPELESS_LAP * usual_s:
            self._stragglers[node] = _Straggler(_LAPS_HELD_BACK, now + min(_REST_LAPS * lap.seconds, _LONGEST_REST_S))
        elif lap.seconds > _STRAGGLING_LAP * usual_s:
            self._stragglers[node] = _Straggler(_LAPS_HELD_BACK)
        elif before and before.laps_left > 1:
            self._stragglers[node] = _Straggler(before.laps_left - 1)

    def is_resting(self, node: PeerId, now: float) -> bool:
        straggler = self._stragglers.get(node)
        return bool(straggler and straggler.rests_until and now < straggler.rests_until)

    def warning_for(self, node: PeerId) -> str:
        """What its owner should know, if anything."""
        if not (straggler := self._stragglers.get(node)):
            return ""
        if straggler.rests_until:
            return (
                "This node can't keep up: one turn takes it far longer than others take for a whole lease. "
                "It gets little work while faster nodes are here."
            )
        return "This node is much slower than most in the run, so it gets smaller leases."

    def is_brisk(self, node: PeerId) -> bool:
        return self._speed(node) >= _BRISK_SHARE * self._usual.tokens_per_second

    def fair_load(self, node: PeerId) -> float:
        """The tokens that the node can make in twice the time that others take. That lets a load double each time."""
        if node not in self._laps or not self._recent:
            return math.inf  # its quota bounds it
        if node in self._stragglers:
            return self._speed(node) * self._usual.seconds
        return self._speed(node) * max(2 * self._usual.seconds, _SHORTEST_HORIZON_S)

    def seconds_for(self, node: PeerId, tokens: int, longest_turn: int) -> int:
        speed = max(self._speed(node), SLOWEST_SHARE * self._usual.tokens_per_second)
        # However many turns run side by side, the longest goes one token at a time.
        return BASE_SECONDS + math.ceil(SLACK * tokens / speed + longest_turn / UNKNOWN_TOKENS_PER_SECOND)

    def _speed(self, node: PeerId) -> float:
        return self._laps[node].tokens_per_second if node in self._laps else UNKNOWN_TOKENS_PER_SECOND


class Cooldowns:
    def __init__(self) -> None:
        self._debts: dict[PeerId, float] = {}
        self._wasted_at: dict[PeerId, float] = {}

    def debt(self, node: PeerId) -> float:
        return self._debts.get(node, 0)

    def wasted_at(self, node: PeerId) -> float:
        return self._wasted_at.get(node, -math.inf)

    def is_waiting(self, node: PeerId, now: float) -> bool:
        seconds = min((self.debt(node) - FREE_TURNS) * SECONDS_PER_TURN, MAX_SECONDS)
        return now < self.wasted_at(node) + seconds

    def waste(self, node: PeerId, turns: int, now: float) -> None:
        self._debts[node] = self.debt(node) + turns
        self._wasted_at[node] = now

    def accept(self, node: PeerId, turns: int) -> None:
        if node in self._debts:
            self._debts[node] = max(self._debts[node] - turns / ACCEPTED_PER_WASTED, 0)
