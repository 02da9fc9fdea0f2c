"""Which nodes are here. No I/O: the time is handed in."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.messages import Ask

SILENCE_S = 30.0
MAX_NODES = 100_000


@dataclass(slots=True)
class Visitor:
    """What a node last said of itself, and how fast it last was."""

    name: str = ""
    engine: str = ""
    policies: tuple[Cid, ...] = ()
    tokens_per_second: float = 0.0
    heard_at: float = 0.0
    has_asked: bool = False


class Roster:
    def __init__(self) -> None:
        self._visitors: OrderedDict[PeerId, Visitor] = OrderedDict()  # the longest silent first

    def __contains__(self, node: PeerId) -> bool:
        return node in self._visitors

    def __len__(self) -> int:
        """With those that have said hello and are still starting, who should hear of the run's end too."""
        return len(self._visitors)

    def __iter__(self) -> Iterator[tuple[PeerId, Visitor]]:
        return ((node, visitor) for node, visitor in self._visitors.items() if visitor.has_asked)

    def expect(self, node: PeerId, now: float) -> Visitor:
        visitor = self._visitors.setdefault(node, Visitor())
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
