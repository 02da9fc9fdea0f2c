"""Bounds the part of a run's work that newcomers, or any one key, may have. No I/O: the time is passed in."""

import math
from collections import Counter, deque
from collections.abc import Hashable
from typing import TypeVar

from commonweight.protocol.ids import PeerId
from commonweight.protocol.limits import MAX_OFFER_TURNS

K = TypeVar("K")

_NEWCOMERS_SHARE = 0.5
_ESTABLISHED_PRESENT_S = 30.0
_SMALLEST_KEY_SHARE = 0.1
_EVEN_SHARES = 2  # that one key may have, if that is more


class NewcomersShare:
    """Limits newcomers, whose keys are free, to a share of the tasks while established nodes are here.

    It counts tasks and not turns, because one turn that is held back holds up its whole group.
    """

    def __init__(self) -> None:
        self.established_heard_at = -math.inf
        self._held: Counter[Hashable] = Counter()

    def add(self, task: Hashable) -> None:
        self._held[task] += 1

    def remove(self, task: Hashable) -> None:
        count_down(self._held, task)

    def room(self, open_tasks: int, now: float) -> int:
        return self._share(open_tasks) - len(self._held) if self._applies(now) else MAX_OFFER_TURNS

    def at_risk(self, open_tasks: int, now: float) -> int:
        return min(len(self._held), self._share(open_tasks)) if self._applies(now) else 0

    def _share(self, open_tasks: int) -> int:
        return max(int(_NEWCOMERS_SHARE * open_tasks), 1)

    def _applies(self, now: float) -> bool:
        return now - self.established_heard_at < _ESTABLISHED_PRESENT_S


class KeyShares:
    """Counts who began the last batch's worth of episodes."""

    def __init__(self, episodes_per_step: int) -> None:
        self._size = episodes_per_step
        self._recent: deque[PeerId] = deque()
        self._counts: Counter[PeerId] = Counter()

    def add(self, node: PeerId) -> None:
        self._recent.append(node)
        self._counts[node] += 1
        if len(self._recent) > self._size:
            count_down(self._counts, self._recent.popleft())

    def room(self, node: PeerId, nodes: int) -> float:
        """Return how many more episodes the node may begin, as one of `nodes` that could."""
        share = max(_EVEN_SHARES / nodes, _SMALLEST_KEY_SHARE)
        return share * self._size - self._counts[node] if share < 1 else math.inf


def count_down(counts: Counter[K], key: K) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
