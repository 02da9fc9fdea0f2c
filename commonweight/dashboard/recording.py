"""Copies a run's metrics to metrics.jsonl, TensorBoard and Weights & Biases.

Each is opened with the whole lineage so far, and opened again after a resume has undone steps. So none holds a step
twice, or one that was undone, and one that is switched on in the middle of a run still gets all of it.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import msgspec

from commonweight.coordinator.config import MetricsConfig
from commonweight.dashboard.history import History, Lineage, Point
from commonweight.errors import missing_extra
from commonweight.ledger.reader import read_ledger
from commonweight.ledger.records import Opening
from commonweight.protocol.invite import run_id
from commonweight.runtime.files import write_atomically

METRICS_NAME = "metrics.jsonl"

_INTERVAL_S = 1.0
_RETRY_S = 60.0

Append = Callable[[Sequence[Point]], object]
Sink = Callable[[Lineage], AbstractContextManager[Append]]

log = logging.getLogger(__name__)


def choose_sinks(folder: Path, config: MetricsConfig) -> dict[str, Sink]:
    sinks: dict[str, Sink] = {METRICS_NAME: partial(_jsonl, folder / METRICS_NAME)}
    if config.tensorboard:
        _require("tensorboard", "metrics.tensorboard")
        sinks["TensorBoard"] = partial(_tensorboard, folder / "tensorboard")
    if config.wandb_project:
        _require("wandb", "metrics.wandb_project")
        sinks["Weights & Biases"] = partial(_wandb, folder, config.wandb_project)
    return sinks


def record(history: History, name: str, sink: Sink, stop: threading.Event) -> None:
    """Keep `sink` up to date until `stop` is set, and once more after that. Its failure never ends a run."""
    while True:
        last_try = stop.is_set()
        try:
            if not _follow(history, sink, stop):
                return
        except Exception as error:  # a tracker may raise anything
            log.warning("Can't write metrics to %s (%s); they will follow once that is mended.", name, error)
            if last_try:
                return
            stop.wait(_RETRY_S)


def _follow(history: History, sink: Sink, stop: threading.Event) -> bool:
    """Whether it ended because steps were undone."""
    written, stopping = history.read(), False
    with sink(written) as append:
        while not stopping:
            stopping = stop.wait(_INTERVAL_S)
            lineage = history.read()
            if lineage.rewinds != written.rewinds:
                return True
            if news := lineage.points[len(written.points) :]:
                append(news)
            written = lineage
    return False


def _require(extra: str, setting: str) -> None:
    if find_spec(extra) is None:
        raise missing_extra(f"`{setting}`", extra)


@contextmanager
def _jsonl(path: Path, lineage: Lineage) -> Iterator[Append]:
    def lines(points: Sequence[Point]) -> bytes:
        rows = [{"kind": point.kind, "step": point.step, "time": point.time} | point.metrics for point in points]
        return msgspec.json.Encoder().encode_lines(rows)

    def append(points: Sequence[Point]) -> None:
        with path.open("ab") as file:
            file.write(lines(points))

    write_atomically(path, lines(lineage.points))
    yield append


@contextmanager
def _tensorboard(folder: Path, lineage: Lineage) -> Iterator[Append]:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    def append(points: Sequence[Point]) -> None:
        for point in points:
            values = [{"tag": tag, "simple_value": value} for tag, value in _tagged(point).items()]
            writer.write(Event(wall_time=point.time, step=point.step, summary={"value": values}).SerializeToString())
        writer.flush()

    folder.mkdir(exist_ok=True)
    for earlier in folder.glob("events.out.tfevents.*.commonweight"):
        earlier.unlink()
    # Under a new name, or a TensorBoard that is open would read on from where the old file ended.
    with (folder / f"events.out.tfevents.{time.time_ns()}.commonweight").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        append(lineage.points)
        yield append


@contextmanager
def _wandb(folder: Path, project: str, lineage: Lineage) -> Iterator[Append]:
    """Its history can't be undone, so each lineage is a run of its own there, and a group holds them together."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def append(points: Sequence[Point]) -> None:
        # Its own steps may only rise, and held-out scores come late. Positions do rise, and say where to resume.
        for point in points:
            if point.position >= unsent:
                run.log({"step": point.step} | _tagged(point), step=point.position, commit=True)

    with read_ledger(folder) as ledger:
        opening = ledger.last_record(Opening)
    assert opening, "recording starts after the launch"
    group = run_id(opening.root_key, opening.nonce)[-16:]
    # By default it would also send the log, the command line, the checkout's state and a survey of the machine.
    settings = wandb.Settings(
        host="",
        console="off",
        silent=True,
        disable_git=True,
        disable_code=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
    identity = f"{group}-{lineage.rewinds}"
    with wandb.init(
        project=project,
        group=group,
        id=identity,
        name=folder.resolve().name,
        dir=folder,
        resume="allow",
        settings=settings,
    ) as run:
        log.info("Metrics go to Weights & Biases: %s", "offline, for `wandb sync`" if run.offline else run.url)
        unsent = run.step
        run.define_metric("*", step_metric="step")
        append(lineage.points)
        yield append


def _tagged(point: Point) -> dict[str, float]:
    return {f"{point.kind}/{name}": value for name, value in point.metrics.items()}
