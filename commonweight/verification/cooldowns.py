"""Makes redraws cost time. No I/O: the time is handed in.

A turn that comes to nothing is leased again with a new seed, so a node could hold back results that it dislikes, and
even the smallest quota would not stop it. Such turns run up a debt instead, which only accepted work pays off.
"""

import math

from commonweight.protocol.ids import PeerId

FREE_TURNS = 16
SECONDS_PER_TURN = 0.125
MAX_SECONDS = 60.0
ACCEPTED_PER_WASTED = 10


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
