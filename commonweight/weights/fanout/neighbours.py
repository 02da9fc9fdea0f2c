"""The few peers that a node takes blocks from, and what it has learned of them. They outlast a download."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from commonweight.protocol.ids import PeerId
from commonweight.weights.fanout.pace import Pace

CHOSEN = 8  # from the tracker's leads
MOST = 16  # with those that called us first
SHUN_S = 30.0

_MAX_STRIKES = 2
_MAX_SHUNNED = 4096
_IDLE_S = 10.0


@dataclass
class Neighbour:
    useful_at: float
    block_s: float = math.inf  # what its last block took
    strikes: int = 0


class Neighbours:
    def __init__(self) -> None:
        self.current: dict[PeerId, Neighbour] = {}
        self.pace = Pace()
        self.retry_s = 0.0  # how long the tracker last asked us to stay away
        self._shunned_until: dict[PeerId, float] = {}

    def greet(self, caller: PeerId, now: float) -> None:
        """A peer that pulls from us can be called back, even if it only dials out."""
        if len(self.current) < MOST and self._is_new(caller, now):
            self.current[caller] = Neighbour(now)

    def consider(self, leads: Iterable[PeerId], now: float) -> None:
        """Fill the free places. If there are none, a newcomer replaces whoever has long been of no use."""
        for peer in leads:
            if not self._is_new(peer, now):
                continue
            if is_full := len(self.current) >= CHOSEN:
                idlest = min(self.current, key=lambda other: self.current[other].useful_at)
                if now - self.current[idlest].useful_at < _IDLE_S:
                    return
                del self.current[idlest]
            self.current[peer] = Neighbour(now)
            if is_full:
                return

    def praise(self, peer: PeerId, block_s: float, now: float) -> None:
        self.pace.add(block_s)
        if peer in self.current:
            self.current[peer] = Neighbour(now, block_s)

    def strike(self, peer: PeerId, now: float) -> None:
        """It was overtaken by another source, or lacked a block that it had claimed."""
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
