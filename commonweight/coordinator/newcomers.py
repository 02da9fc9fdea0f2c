"""Keeps nodes on probation, whose keys are free, from holding up the rest. No I/O: the time is handed in."""

import math
from collections import Counter

from commonweight.coordinator.scheduler import Job
from commonweight.protocol.limits import MAX_OFFER_TURNS

SHARE = 0.5

_ESTABLISHED_PRESENT_S = 30.0


class Newcomers:
    """Counts tasks and not turns, because one turn that is held back holds up its whole group."""

    def __init__(self) -> None:
        self._leased: Counter[Job] = Counter()
        self._held: Counter[Job] = Counter()  # by newcomers
        self._established_heard_at = -math.inf

    def hear_established(self, now: float) -> None:
        self._established_heard_at = now

    def add(self, job: Job, by_newcomer: bool) -> None:
        self._leased[job] += 1
        if by_newcomer:
            self._held[job] += 1

    def remove(self, job: Job, by_newcomer: bool) -> None:
        for counts in (self._leased, self._held)[: 1 + by_newcomer]:
            counts[job] -= 1
            if not counts[job]:
                del counts[job]

    def room(self, waiting_tasks: int, now: float) -> int:
        """How many more tasks they may have a hand in, all together."""
        if not self._established_are_here(now):
            return MAX_OFFER_TURNS
        return self._share(waiting_tasks) - len(self._held)

    def at_risk(self, waiting_tasks: int, now: float) -> int:
        """How many of their tasks are not to be counted on."""
        return min(len(self._held), self._share(waiting_tasks)) if self._established_are_here(now) else 0

    def _share(self, waiting_tasks: int) -> int:
        return max(int(SHARE * (len(self._leased) + waiting_tasks)), 1)

    def _established_are_here(self, now: float) -> bool:
        return now - self._established_heard_at < _ESTABLISHED_PRESENT_S
