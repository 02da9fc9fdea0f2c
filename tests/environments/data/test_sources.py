import json
import sys

import pytest

from commonweight.environments.config import EnvironmentConfig
from commonweight.environments.data import open_rows, read_problem
from commonweight.errors import UsageError

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: a.jsonl}, {split: validation, path: b.jsonl}]
- config_name: other
  data_files: [{split: train, path: b.jsonl}]
---
"""


@pytest.mark.parametrize(
    ("kind", "name", "is_path"),
    [
        ("math", "openai/gsm8k", False),
        ("math", "data/train.jsonl", True),
        ("math", "train", True),
        ("math", "copy/here", True),
        ("reasoning-gym", "leg_counting", False),
        ("reasoning-gym", "filtered.jsonl", True),
    ],
)
def test_only_paths_are_located(tmp_path, kind, name, is_path):
    (tmp_path / "copy" / "here").mkdir(parents=True)
    located = EnvironmentConfig(kind=kind, data=name, eval_data=name).located(tmp_path.joinpath)
    assert located.data == located.eval_data == (str(tmp_path / name) if is_path else name)


def test_a_data_set_is_read_by_subset_and_split(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "sums"
    folder.mkdir()
    (folder / "README.md").write_text(CARD)
    for name, numbers in {"a": range(300), "b": range(-9, 0)}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps({"question": "?", "answer": n}) for n in numbers))
    data = {"kind": "math", "data": str(folder), "eval_data": str(folder), "subset": "main"}
    config = EnvironmentConfig(**data, eval_split="validation", eval_rows=2)
    assert [row.fields["answer"] for row in open_rows(config)] == list(range(300))
    assert [(row.place, row.fields["answer"]) for row in open_rows(config, held_out=True)] == [
        ("sums (validation), row 1", -9),
        ("sums (validation), row 2", -8),
    ]
    with pytest.raises(UsageError, match=r"'test' split .*validation.*`eval_split`"):
        open_rows(EnvironmentConfig(**data), held_out=True)


def test_generated_rows_repeat_and_held_out_ones_differ():
    settings = {"size": 20, "min_digits": 4, "max_digits": 4}
    config = EnvironmentConfig(kind="reasoning-gym", data="chain_sum", eval_data="chain_sum", generator=settings)
    training, held_out = open_rows(config), open_rows(config, held_out=True)
    assert (len(training), len(held_out)) == (20, 64)
    assert list(training) == list(open_rows(config))
    assert not {row.fields["question"] for row in training} & {row.fields["question"] for row in held_out}
    assert "<answer>" in read_problem(training[0], config).messages[0]["content"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "leg_count"}, "the nearest is 'leg_counting'"),
        ({"data": "chain_sum", "generator": {"digits": 2}}, "its settings are .*min_digits"),
        ({}, "`environment.data` is missing"),
    ],
)
def test_a_bad_task_is_explained(settings, message):
    with pytest.raises(UsageError, match=message):
        open_rows(EnvironmentConfig(kind="reasoning-gym", **settings))


@pytest.mark.parametrize(("extra", "data"), [("datasets", "owner/name"), ("reasoning-gym", "chain_sum")])
def test_a_missing_extra_is_named(monkeypatch, extra, data):
    monkeypatch.setitem(sys.modules, extra.replace("-", "_"), None)
    with pytest.raises(UsageError, match=rf"pip install '\.\[{extra}]'"):
        open_rows(EnvironmentConfig(kind="reasoning-gym", data=data))
