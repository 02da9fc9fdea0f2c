import shutil
import sqlite3
from contextlib import closing

import pytest

from commonweight.ledger.writer import Ledger
from commonweight.protocol.invite import Invite
from tests.commands import commonweight
from tests.toy import write_toy_inputs


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_toy_inputs(folder)
    (folder / "broken.jsonl").write_text('{"question": "red"}\n{"question": \n')
    shutil.copytree(folder / "model", folder / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    for name in ("empty", "newer", "damaged"):
        (folder / name).mkdir()
    Ledger(folder / "empty").close()
    with closing(sqlite3.connect(folder / "newer" / "ledger.sqlite")) as newer:
        newer.execute("PRAGMA user_version = 99")
    (folder / "damaged" / "ledger.sqlite").write_text("no database" * 100)
    return folder


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: COMMAND"),
        ("run run.toml", "required: --dir"),
        ("run absent.toml --dir out", "Can't read absent.toml"),
        ("run run.toml --dir out --set train.max_lg=1", "the nearest is `train.max_lag`"),
        ("run run.toml --dir out --set environment.data=absent.jsonl", "absent.jsonl"),
        ("run run.toml --dir out --set environment.data=broken.jsonl", "broken.jsonl, line 2"),
        ("run run.toml --dir out --set environment.reward=rewards.py:absent", "absent"),
        ("run run.toml --dir out --set model=nobody/nothing", "Can't load the model nobody/nothing"),
        ("run run.toml --dir out --set model=weightless", "Can't load the model"),
        ("run run.toml --dir run.toml", "Can't write to"),
        ("run run.toml --dir out --local-nodes -1", "whole number"),
        ("node nonsense --home out", "not an invite"),
        (f"node {Invite(bytes(32), bytes(16), ['nowhere'])} --home out", "nowhere"),
        ("bootstrap --home out --listen 4001", "4001"),
        ("status out", "neither a run's folder nor a node's home"),
        ("status newer", "newer release"),
        ("status damaged", "not a database"),
        ("proof list out", "holds no ledger.sqlite"),
        ("proof show empty abc", "No result has an id that starts with abc"),
        ("peers ban empty somebody", "not a peer id"),
        ("export empty out", "no weights yet"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_input_gives_one_sentence_and_status_2(inputs, monkeypatch, arguments, cause):
    monkeypatch.chdir(inputs)
    done = commonweight(*arguments.split())
    [sentence] = [line for line in done.stderr.splitlines() if not line[0].isdigit()]  # log lines start with the time
    assert (done.returncode, done.stdout) == (2, "")
    assert sentence.startswith("error: ") and cause in sentence
    assert not (inputs / "out" / "ledger.sqlite").exists()
