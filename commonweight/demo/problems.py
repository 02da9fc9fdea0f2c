"""The demo's word problems, and the worked examples for its warm-up."""

import json
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

BUDGETS = (8, 24)
DATA_FILES = ("train.jsonl", "test.jsonl", "traces.jsonl")

_HELD_OUT = 9  # pairs of numbers; each gives a test problem for each operation, in each order
_NAMES = ("Tom", "Ann", "Sam", "Mary", "Ben", "Lucy")
_THINGS = ("apples", "books", "coins", "cards", "pens", "eggs")
_STORIES = {
    "+": (
        "{name} has {a} {things} and gets {b}. How many now?",
        "{name} had {a} {things} and found {b}. How many now?",
    ),
    "*": (
        "{name} has {a} bags of {b} {things}. How many {things}?",
        "{name} has {a} boxes of {b} {things}. How many {things}?",
    ),
}
# One way to think for each budget, about that many tokens long. Each continues the prefill in run.toml.
_THOUGHTS = {
    8: "\n{work}",
    24: ", so let me read the question and take it one step at a time: {work}",
}


@dataclass(frozen=True)
class _Problem:
    question: str
    work: str
    answer: int


def _problem(rng: random.Random, a: int, sign: str, b: int) -> _Problem:
    story = rng.choice(_STORIES[sign])
    answer = a + b if sign == "+" else a * b
    question = story.format(name=rng.choice(_NAMES), things=rng.choice(_THINGS), a=a, b=b)
    return _Problem(question, f"{a} {sign} {b} = {answer}", answer)


def _problems(rng: random.Random, pairs: list[tuple[int, int]]) -> list[_Problem]:
    return [_problem(rng, a, sign, b) for pair in pairs for a, b in (pair, pair[::-1]) for sign in _STORIES]


def _write(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_data(folder: Path, seed: int) -> None:
    """Write `DATA_FILES`. No pair of numbers in the test set occurs in the others."""
    rng = random.Random(seed)
    pairs = [(a, b) for a in range(2, 10) for b in range(2, a + 1)]
    rng.shuffle(pairs)
    test, train = _problems(rng, pairs[:_HELD_OUT]), _problems(rng, pairs[_HELD_OUT:] * 4)
    rng.shuffle(train)

    folder.mkdir(parents=True, exist_ok=True)
    for name, problems in (("train", train), ("test", test)):
        _write(folder / f"{name}.jsonl", ({"question": p.question, "answer": str(p.answer)} for p in problems))
    traces = (
        {"question": p.question, "budget": b, "completion": f"{_THOUGHTS[b].format(work=p.work)}</think>\n{p.answer}"}
        for p in train[:60]
        for b in BUDGETS
    )
    _write(folder / "traces.jsonl", traces)
