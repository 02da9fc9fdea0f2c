"""Metrics as the charts take them: however long the run, a curve has a bounded number of points."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from commonweight.dashboard.history import Lineage, Point

MAX_POINTS = 300


class Curve(Struct, frozen=True):
    """Where a point stands for several steps, `low` and `high` are their extremes, so that no spike is hidden."""

    step: list[int]
    mean: list[float]
    low: list[float] | None = None
    high: list[float] | None = None


class Curves(Struct, frozen=True):
    edition: int
    train: dict[str, Curve]
    held_out: dict[str, Curve]


def curves(lineage: Lineage) -> Curves:
    points = sorted(lineage.points, key=lambda point: point.step)
    train, held_out = (_curves([point for point in points if point.kind == kind]) for kind in ("train", "held_out"))
    return Curves(lineage.edition, train, held_out)


def _curves(points: Sequence[Point]) -> dict[str, Curve]:
    steps, values = defaultdict(list), defaultdict(list)
    for point in points:
        for name, value in point.metrics.items():
            steps[name].append(point.step)
            values[name].append(value)
    return {name: _thinned(steps[name], values[name]) for name in steps}


def _thinned(steps: list[int], values: list[float]) -> Curve:
    if len(steps) <= MAX_POINTS:
        return Curve(steps, values)
    starts = np.arange(0, len(steps), math.ceil(len(steps) / MAX_POINTS))
    ends, values_S = np.append(starts[1:], len(steps)), np.array(values)
    return Curve(
        step=[steps[end - 1] for end in ends],
        mean=(np.add.reduceat(values_S, starts) / (ends - starts)).tolist(),
        low=np.minimum.reduceat(values_S, starts).tolist(),
        high=np.maximum.reduceat(values_S, starts).tolist(),
    )
