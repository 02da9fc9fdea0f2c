import json
import logging
import shutil
import sys
from contextlib import closing

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.dashboard_rig import Scribe
from commonweight.coordinator.config import MetricsConfig
from commonweight.dashboard import recording
from commonweight.dashboard.curves import MAX_POINTS, curves
from commonweight.dashboard.history import History, Lineage, Point
from commonweight.errors import UsageError
from tests.commands import wait_until
from tests.dashboard.runs import served, take_step


@pytest.fixture
def scribe(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_INTERVAL_S", 0.02)
    scribe = Scribe(tmp_path / "run", steps=10)
    with closing(scribe.ledger):
        yield scribe


def logged(folder):
    file = folder / "metrics.jsonl"
    rows = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else [])
    return [(row["step"], row["loss"] if row["kind"] == "train" else "held out") for row in rows]


def tensorboard_scalars(folder, tag):
    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def test_sampled_figures_count_the_flat_groups_that_a_step_left_out(run):
    first, second = (point.metrics for point in History(run.folder).read().points if point.kind == "train")
    assert (first["reward"], first["sampled/reward"], first["sampled/flat_share"]) == (0.5, 0.75, 0.5)
    assert first["budget_8/thinking_tokens"] == first["budget_24/thinking_tokens"] == 15
    assert (second["sampled/reward"], second["sampled/accuracy"], second["sampled/flat_share"]) == (0.125, 0.5, 0)
    assert "budget_24/thinking_tokens" not in second


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    points = [Point("train", step, step, 0, {"grad_norm": 1001 if step == 777 else 1}) for step in range(1, 3000)]
    curve = curves(Lineage(0, tuple(points))).train["grad_norm"]
    assert len(curve.step) == MAX_POINTS and (curve.step[0], curve.step[-1]) == (10, 2999)
    assert (max(curve.high), max(curve.mean), set(curve.low), curve.mean[-1]) == (1001, 101, {1}, 1)


def test_history_starts_again_when_the_folder_holds_another_run(run, scribe, tmp_path):
    history = History(shutil.copytree(run.folder, tmp_path / "watched"))
    before = history.read()
    take_step(scribe, 9)
    shutil.rmtree(tmp_path / "watched")
    shutil.copytree(tmp_path / "run", tmp_path / "watched")
    assert [point.metrics["loss"] for point in history.read().points] == [9]
    assert history.read().rewinds > before.rewinds


def test_files_hold_each_step_once_through_a_rewind_and_a_resume(scribe, tmp_path):
    folder = tmp_path / "run"
    with served(folder, metrics=MetricsConfig(tensorboard=True)):
        for loss in (1, 2, 3):
            take_step(scribe, loss)
            scribe.evaluate(0.5, {8: 8})
        wait_until(lambda: len(logged(folder)) == 6)
        scribe.rewind(1)
        take_step(scribe, 20)
    assert logged(folder) == [(1, 1), (1, "held out"), (2, 20)]
    assert tensorboard_scalars(folder, "train/loss") == [(1, 1), (2, 20)]

    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"cut short by a cra')
    take_step(scribe, 30)
    with served(folder, metrics=MetricsConfig(tensorboard=True)):
        take_step(scribe, 40)
    assert logged(folder) == [(1, 1), (1, "held out"), (2, 20), (3, 30), (4, 40)]
    assert tensorboard_scalars(folder, "train/loss") == [(1, 1), (2, 20), (3, 30), (4, 40)]
    assert tensorboard_scalars(folder, "held_out/accuracy") == [(1, 0.5)]


def test_a_tracker_that_fails_holds_up_nothing_and_later_gets_everything(scribe, tmp_path, monkeypatch):
    folder, warnings = tmp_path / "run", []
    monkeypatch.setattr(logging.getLogger(recording.__name__), "warning", lambda _, name, *__: warnings.append(name))
    (folder / "tensorboard").write_text("in the way")
    with served(folder, metrics=MetricsConfig(tensorboard=True)):
        take_step(scribe, 1)
        wait_until(lambda: warnings and logged(folder))
        (folder / "tensorboard").unlink()
    assert set(warnings) == {"TensorBoard"} and tensorboard_scalars(folder, "train/loss") == [(1, 1)]


@pytest.mark.parametrize(
    ("module", "config"),
    [("tensorboard", MetricsConfig(tensorboard=True)), ("wandb", MetricsConfig(wandb_project="p"))],
)
def test_a_missing_extra_is_named(module, config, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install '\.\[{module}]'"):
        recording.choose_sinks(tmp_path, config)
