"""Idle nodes wait here with their request open. One is woken only when there is something for it."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from commonweight.coordinator.leases import Leases
from commonweight.protocol.envelope import Signed
from commonweight.protocol.ids import PeerId
from commonweight.protocol.messages import Ask, Lease

Issue = Callable[[PeerId, Ask, int], list[Signed[Lease]]]


@dataclass
class _Seat:
    ask: Ask
    leases: list[Signed[Lease]] = field(default_factory=list)
    called: asyncio.Event = field(default_factory=asyncio.Event)


class WaitingRoom:
    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._seats: dict[PeerId, _Seat] = {}  # the longest waiting first

    def __len__(self) -> int:
        return len(self._seats)

    async def wait(self, node: PeerId, ask: Ask) -> list[Signed[Lease]]:
        """Returns the leases that the node was given meanwhile."""
        self.wake([node])
        seat = self._seats[node] = _Seat(ask)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(ask.wait_s):
                    await seat.called.wait()
        finally:
            if self._seats.get(node) is seat:
                del self._seats[node]
        return seat.leases

    def wake(self, nodes: Iterable[PeerId]) -> None:
        for node in nodes:
            if seat := self._seats.pop(node, None):
                seat.called.set()

    def wake_all(self) -> None:
        self.wake(list(self._seats))

    def hand_out(self, issue: Issue) -> None:
        """Spread the waiting tasks. Newcomers take their share first, or they would never get to prove themselves."""
        scheduler, standings = self._leases.scheduler, self._leases.standings
        if not scheduler.waiting_tasks:
            return
        idle = [node for node, seat in self._seats.items() if seat.ask.turns]
        newcomers = sorted((node for node in idle if standings.of(node).on_probation), key=self._leases.debt)
        established = [node for node in idle if not standings.of(node).on_probation]
        for nodes in (newcomers, established):
            for served, node in enumerate(nodes):
                if not scheduler.waiting_tasks or (nodes is newcomers and self._leases.room_for_newcomers() <= 0):
                    break
                seat = self._seats[node]
                seat.leases = issue(node, seat.ask, math.ceil(scheduler.waiting_tasks / (len(nodes) - served)))
                if seat.leases:
                    self.wake([node])
