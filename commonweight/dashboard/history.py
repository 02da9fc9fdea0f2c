"""A run's metrics, step by step, which follow the ledger as it grows. Charts, files and Prometheus all read these."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from commonweight.ledger.reader import LedgerReader, read_ledger
from commonweight.ledger.records import Estimate, Evaluation, Group, Rewind, Scores, Step

_NEWS = """
SELECT position, time, kind, object FROM entries
WHERE kind IN ('Group', 'Step', 'Evaluation', 'Rewind') AND position > ? ORDER BY position
"""
_IS_THERE = "SELECT 1 FROM entries WHERE position = ? AND object = ?"


class Point(Struct, frozen=True):
    """`position` and `time` are those of its entry in the ledger."""

    kind: Literal["train", "held_out"]
    step: int
    position: int
    time: float
    metrics: dict[str, float]


class Lineage(Struct, frozen=True):
    """The points that no resume has undone, as they were written. They only grow while `rewinds` stays the same."""

    rewinds: int
    points: tuple[Point, ...]

    @property
    def edition(self) -> str:
        return f"{self.rewinds}.{len(self.points)}"

    def last(self, kind: str) -> Point | None:
        return max((point for point in self.points if point.kind == kind), key=lambda point: point.step, default=None)


class History:
    """Any thread may read it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._position, self._entry = -1, ""  # the last that was taken
        self._rewinds = 0
        self._points: list[Point] = []
        self._since_last_step = _Means()

    def read(self) -> Lineage:
        with self._lock, read_ledger(self._folder) as ledger:
            if self._entry and not any(ledger.rows(_IS_THERE, self._position, self._entry)):
                self._position, self._entry = -1, ""  # the folder was restored from a copy, or holds another run now
                self._go_back_to(-1)
            for position, time, kind, cid in ledger.rows(_NEWS, self._position):
                self._take(ledger, position, time, kind, ledger.data(cid))
                self._position, self._entry = position, cid
            return Lineage(self._rewinds, tuple(self._points))

    def _take(self, ledger: LedgerReader, position: int, time: float, kind: str, data: bytes) -> None:
        match kind:
            case "Group":
                if (group := msgspec.json.decode(data, type=Group)).fate == "flat":
                    self._since_last_step.add(group)
            case "Step":
                step = msgspec.json.decode(data, type=Step)
                for cid in step.groups:
                    self._since_last_step.add(msgspec.json.decode(ledger.data(cid), type=Group))
                self._points.append(
                    Point("train", step.step, position, time, step.metrics | self._since_last_step.take())
                )
            case "Evaluation":
                evaluation = msgspec.json.decode(data, type=Evaluation)
                self._points.append(Point("held_out", evaluation.step, position, time, _held_out(evaluation)))
            case "Rewind":
                self._go_back_to(msgspec.json.decode(data, type=Rewind).step)

    def _go_back_to(self, step: int) -> None:
        kept = [point for point in self._points if point.step <= step]
        self._rewinds += len(kept) < len(self._points)
        self._points, self._since_last_step = kept, _Means()


class _Means:
    """Over a step's groups and the flat ones that they replaced. A step's own figures leave out what the model always
    gets right or always gets wrong, and so can stand still while it learns."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)

    def add(self, group: Group) -> None:
        thinking = sum(episode.thinking_tokens for episode in group.episodes)
        sums = {
            "sampled/reward": sum(episode.reward for episode in group.episodes),
            "sampled/accuracy": sum(episode.accuracy for episode in group.episodes),
            "sampled/thinking_tokens": thinking,
            "sampled/flat_share": len(group.episodes) * (group.fate == "flat"),
        }
        if group.budget is not None:
            sums[f"budget_{group.budget}/thinking_tokens"] = thinking
        for name, total in sums.items():
            self._sums[name] += total
            self._counts[name] += len(group.episodes)

    def take(self) -> dict[str, float]:
        return {name: self._sums.pop(name) / self._counts.pop(name) for name in list(self._sums)}


def _held_out(evaluation: Evaluation) -> dict[str, float]:
    metrics = dict(_figures(evaluation.overall))
    for scores in evaluation.by_budget:
        metrics |= {f"budget_{scores.budget}/{name}": value for name, value in _figures(scores)}
    return metrics


def _figures(scores: Scores) -> Iterator[tuple[str, float]]:
    yield "samples", scores.samples
    for name, estimate in msgspec.structs.asdict(scores).items():
        if isinstance(estimate, Estimate):
            yield name, estimate.mean
            if estimate.standard_error is not None:
                yield f"{name}_standard_error", estimate.standard_error
