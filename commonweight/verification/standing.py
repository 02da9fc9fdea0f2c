"""How far each node is trusted. No I/O.

Holding back a result buys a redraw, so a node's quota grows with accepted work and halves when work comes to nothing.
"""

from collections.abc import Mapping

from commonweight.protocol.ids import PeerId
from commonweight.protocol.limits import MAX_OFFER_TURNS
from commonweight.protocol.messages import Outcome

NEWCOMER_TURNS = 16
FEWEST_TURNS = 8


class Standings:
    def __init__(self, bans: Mapping[PeerId, str]) -> None:
        self.bans = dict(bans)
        self._quotas: dict[PeerId, int] = {}

    def quota(self, node: PeerId) -> int:
        """How many turns the node may have without a verdict."""
        return 0 if node in self.bans else self._quotas.get(node, NEWCOMER_TURNS)

    def record(self, node: PeerId, outcome: Outcome, turns: int, reason: str) -> None:
        match outcome:
            case Outcome.ACCEPTED:
                self._quotas[node] = min(self.quota(node) + turns, MAX_OFFER_TURNS)
            case Outcome.DOUBTFUL | Outcome.LATE | Outcome.LOST:
                self._quotas[node] = max(self.quota(node) // 2, FEWEST_TURNS)
            case Outcome.REJECTED:
                self.bans.setdefault(node, reason)
