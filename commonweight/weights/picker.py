"""Decides which block a node asks of whom during one download. No I/O.

- Neighbours come first: the fastest of them, for the blocks that the fewest of them hold.
- A request that is late is repeated to another source, and whichever comes second is cancelled.
- The origin is asked only for what the tracker grants, unless the node has no neighbours.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from random import Random
from statistics import median_low
from typing import NamedTuple

from commonweight.protocol.ids import PeerId
from commonweight.weights.bundle import Bitfield, bitfield_of, random_block

ORIGIN = "origin"
TICK_S = 0.25  # `plan` is due after each event, and this often without one
STARVED_S = 2.0
TARGET_NEIGHBOURS = 8  # from the tracker's leads
MAX_NEIGHBOURS = 16  # with those that called us first
SHUN_S = 30.0

# Transfer times
_FIRST_GUESS_S = 1.0
_SAMPLES = 15
_LATE_FACTOR = 3
_MIN_LATE_S, _MAX_LATE_S = 1.0, 90.0

# Neighbours
_MAX_STRIKES = 2
_MAX_SHUNNED = 4096
_IDLE_S = 10.0

# Requests
_MIN_SLOTS, _MAX_SLOTS = 4, 32
_RATE_WINDOW_S = 2.0
_NEWS_GAP_S = 0.2
_NEWS_BLOCKS_PER_S = 16_000  # so that one neighbour's bitmaps cost 2 kB/s at most
_MORE_PEERS_S = 5.0
_ORIGIN_RETRY_S = 2.0


class TransferTimes:
    """Tracks the median time of recent transfers, and from it when one counts as late."""

    def __init__(self) -> None:
        self.usual_s = _FIRST_GUESS_S
        self._samples = deque([_FIRST_GUESS_S], maxlen=_SAMPLES)

    def add(self, seconds: float) -> None:
        self._samples.append(seconds)
        self.usual_s = median_low(self._samples)

    @property
    def late_s(self) -> float:
        return min(max(_LATE_FACTOR * self.usual_s, _MIN_LATE_S), _MAX_LATE_S)


@dataclass
class Neighbour:
    useful_at: float
    block_s: float = math.inf  # what its last block took
    strikes: int = 0


class Neighbours:
    """The peers that a node trades blocks with, and those that it shuns. They outlast one download."""

    def __init__(self) -> None:
        self.current: dict[PeerId, Neighbour] = {}
        self.times = TransferTimes()
        self.retry_s = 0.0  # how long the tracker last asked us to stay away
        self._shunned_until: dict[PeerId, float] = {}

    def add_caller(self, caller: PeerId, now: float) -> None:
        """Add a peer that pulls from us, if there is room. It can be called back even if it only dials out."""
        if len(self.current) < MAX_NEIGHBOURS and self._is_new(caller, now):
            self.current[caller] = Neighbour(now)

    def add_leads(self, leads: Iterable[PeerId], now: float) -> None:
        """Fill the free places from `leads`. If there are none, one replaces a neighbour that has long been idle."""
        for peer in leads:
            if not self._is_new(peer, now):
                continue
            if is_full := len(self.current) >= TARGET_NEIGHBOURS:
                idlest = min(self.current, key=lambda other: self.current[other].useful_at)
                if now - self.current[idlest].useful_at < _IDLE_S:
                    return
                del self.current[idlest]
            self.current[peer] = Neighbour(now)
            if is_full:
                return

    def record_block(self, peer: PeerId, block_s: float, now: float) -> None:
        self.times.add(block_s)
        if peer in self.current:
            self.current[peer] = Neighbour(now, block_s)

    def strike(self, peer: PeerId, now: float) -> None:
        """Count a fault against `peer`: another source overtook it, or it lacked a block that it had claimed."""
        if neighbour := self.current.get(peer):
            neighbour.block_s = math.inf
            neighbour.strikes += 1
            if neighbour.strikes == _MAX_STRIKES:
                self.shun(peer, now + SHUN_S)

    def shun(self, peer: PeerId, until: float) -> None:
        self.current.pop(peer, None)
        self._shunned_until[peer] = max(until, self._shunned_until.pop(peer, until))
        if len(self._shunned_until) > _MAX_SHUNNED:
            del self._shunned_until[next(iter(self._shunned_until))]

    def _is_new(self, peer: PeerId, now: float) -> bool:
        return peer not in self.current and now >= self._shunned_until.get(peer, -math.inf)


class Request(NamedTuple):
    """A request for a block. With none, it asks a neighbour what it holds, or the tracker for leads."""

    source: PeerId
    block: int | None = None


SEEK = Request(ORIGIN)


class Need(NamedTuple):
    """The blocks to ask the tracker for, and whether peers have stopped sending any."""

    wanted: Bitfield = 0
    starved: bool = False


class BlockPicker:
    """Plans the requests of one download.

    The caller sends each request that `plan` returns, reports how it ended, and cancels any that leaves `open`.
    """

    def __init__(self, missing: Bitfield, neighbours: Neighbours, has_ticket: bool, rng: Random, now: float) -> None:
        self.missing = missing
        self.open: dict[Request, float] = {}  # and when each began
        self.held_by: dict[PeerId, Bitfield] = {}
        self.need = Need()
        self._neighbours = neighbours
        self._has_ticket = has_ticket
        self._rng = rng
        self._news_gap_s = _NEWS_GAP_S + missing.bit_length() / _NEWS_BLOCKS_PER_S
        self._heard_at: dict[PeerId, float] = {}
        self._arrivals: deque[float] = deque()
        self._fed_at = now
        self._granted: list[int] = []
        self._owes_report = False
        self._sought_at: float | None = None
        self._origin_rests_until = now
        # Everyone learns of a policy at once, and the neighbours' news may make asking needless.
        self._seek_at = now + (rng.uniform(0, min(neighbours.retry_s, STARVED_S)) if self._peers() else 0)

    def plan(self, now: float) -> list[Request]:
        """Open and return the requests to send now."""
        peers = self._peers()
        self._forget_all_but(peers)
        before = len(self.open)
        for block in self._granted:
            if self.missing >> block & 1:
                self.open.setdefault(Request(ORIGIN, block), now)
        self._granted = []
        if peers:
            self._ask_neighbours(peers, now)
        elif self._sought_at is not None and now >= self._origin_rests_until:
            self._ask_origin(now)
        if self._should_seek(len(peers), now):
            self.open[SEEK] = now
        return list(self.open)[before:]

    def is_starved(self, now: float) -> bool:
        return now - self._fed_at >= STARVED_S

    def on_leads(self, peers: Iterable[PeerId], blocks: list[int], retry_s: float, now: float) -> None:
        del self.open[SEEK]
        self._neighbours.add_leads(peers, now)
        self._neighbours.retry_s = retry_s
        self._has_ticket, self._granted, self._owes_report = True, blocks, bool(blocks)
        self._sought_at, self._seek_at = now, now + (0 if blocks else max(retry_s, TICK_S))

    def on_answer(self, request: Request, held: Bitfield, now: float) -> None:
        """Note that a neighbour said what it holds, and sent no block."""
        del self.open[request]
        self.held_by[request.source], self._heard_at[request.source] = held, now
        if request.block is not None:
            self._neighbours.strike(request.source, now)

    def on_block(self, request: Request, held: Bitfield, now: float) -> None:
        """Note that a block arrived with the right hash, and close its rivals. `held` is its source's bitfield."""
        assert request.block is not None
        started = self.open.pop(request)
        self.missing &= ~(1 << request.block)
        self._arrivals.append(now)
        if request.source != ORIGIN:
            self.held_by[request.source], self._heard_at[request.source], self._fed_at = held, now, now
            self._neighbours.record_block(request.source, now - started, now)
        for rival in [other for other in self.open if other.block == request.block]:
            if self.open.pop(rival) < started:
                self._neighbours.strike(rival.source, now)

    def on_failure(self, request: Request, now: float) -> None:
        del self.open[request]
        if request == SEEK:
            self._sought_at, self._owes_report = now, False
            self._seek_at = now + max(self._neighbours.retry_s, _ORIGIN_RETRY_S)
        elif request.source == ORIGIN:
            self._origin_rests_until = now + _ORIGIN_RETRY_S
        else:
            self._neighbours.shun(request.source, now + SHUN_S)

    def on_lie(self, request: Request) -> None:
        self._neighbours.shun(request.source, math.inf)
        self._forget_all_but(self._peers())

    def _forget_all_but(self, peers: list[PeerId]) -> None:
        sources = {ORIGIN, *peers}
        self.open = {request: at for request, at in self.open.items() if request.source in sources}
        self.held_by = {peer: held for peer, held in self.held_by.items() if peer in sources}

    def _peers(self) -> list[PeerId]:
        """Return the neighbours that we may ask, fastest first."""
        current = self._neighbours.current
        return sorted(current, key=lambda peer: current[peer].block_s) if self._has_ticket else []

    def _slots(self, now: float) -> int:
        """Return how many requests to keep open.

        About a second's worth is enough to fill a long line, and few enough that each block is soon passed on.
        """
        while self._arrivals and now - self._arrivals[0] > _RATE_WINDOW_S:
            self._arrivals.popleft()
        return min(_MIN_SLOTS + int(len(self._arrivals) / _RATE_WINDOW_S), _MAX_SLOTS)

    def _from_origin(self) -> Bitfield:
        return bitfield_of(block for source, block in self.open if source == ORIGIN and block is not None)

    def _ask_origin(self, now: float) -> None:
        asked = self._from_origin()
        while (wanted := self.missing & ~asked) and asked.bit_count() < self._slots(now):
            block = random_block(wanted, self._rng)
            self.open[Request(ORIGIN, block)] = now
            asked |= 1 << block
        self.need = Need()

    def _ask_neighbours(self, peers: list[PeerId], now: float) -> None:
        times, slots = self._neighbours.times, self._slots(now)
        timely, late, busy = [], set(), Counter[PeerId]()
        for (source, block), started in self.open.items():
            if block is not None:
                busy[source] += 1
                if now - started < times.late_s:
                    timely.append(block)
                else:
                    late.add(source)
        sources = [peer for peer in peers if peer not in late]
        wanted, room = self.missing & ~bitfield_of(timely), slots - len(timely)
        once, twice, often = _held_at_least(self.held_by.get(peer, 0) for peer in sources)

        for depth in range(max(2, slots // len(peers))):  # each gets one request before any gets another
            if room <= 0 or not wanted & once:
                break
            for peer in sources:
                is_quick = self._neighbours.current[peer].block_s <= 2 * times.usual_s
                offered = self.held_by.get(peer, 0) & wanted
                if offered and room > 0 and busy[peer] == depth and (is_quick or not depth):
                    block = random_block(offered & ~twice or offered & ~often or offered, self._rng)
                    self.open[Request(peer, block)] = now
                    busy[peer] += 1
                    wanted, room = wanted & ~(1 << block), room - 1

        for peer in peers:
            is_spent = not busy[peer] and not self.held_by.get(peer, 0) & self.missing
            if is_spent and now - self._heard_at.get(peer, -math.inf) >= self._news_gap_s:
                self.open.setdefault(Request(peer), now)

        wanted &= ~self._from_origin()
        starved = room > 0 and self.is_starved(now)
        self.need = Need(wanted if starved else wanted & ~once, starved)

    def _should_seek(self, peer_count: int, now: float) -> bool:
        if SEEK in self.open or now < self._seek_at:
            return False
        if self._owes_report:  # the tracker counts a grant as under way until it hears from us
            return not self._from_origin()
        is_due = self._sought_at is None or now - self._sought_at >= _MORE_PEERS_S
        return bool(self.need.wanted) or (peer_count < TARGET_NEIGHBOURS and is_due)


def _held_at_least(holdings: Iterable[Bitfield]) -> tuple[Bitfield, Bitfield, Bitfield]:
    """Return the blocks that one or more, two or more, and four or more of the bitfields hold."""
    once = twice = thrice = often = 0
    for held in holdings:
        once, twice, thrice, often = once | held, twice | once & held, thrice | twice & held, often | thrice & held
    return once, twice, often
