"""Scores answers to reasoning-gym's tasks. Some answers take for ever, so this runs only in a worker."""

import inspect
import math
import re
from contextlib import suppress
from typing import Any

from commonweight.environments.data.generated import import_tasks, open_task
from commonweight.environments.grading.markup import stated
from commonweight.errors import RewardError

_RUNS_ITS_INPUT = re.compile(r"\b(?:eval|exec|parse_expr|sympify)\(")
_FUNCTIONS = r"(?:a?(?:sin|cos|tan|cot|sec|csc)h?|arc(?:sin|cos|tan)|exp|log|ln|sqrt|[aA]bs|pi)"
_FORMULA = re.compile(rf"(?:(?:{_FUNCTIONS}|[a-zA-Z])(?![a-zA-Z])|[\d\s+*/^.,()\[\]-])*+", re.ASCII)
_WITHOUT_CALLS = re.compile(r"""[\w\s+*/^.,\[\]'"-]*+""", re.ASCII)
_ATTRIBUTE = re.compile(r"\.\s*[a-zA-Z_]")


class Scorers:
    def __init__(self, settings: dict[str, Any]) -> None:
        import_tasks()  # the slow import belongs to start-up
        self._settings = settings
        self._tasks: dict[str, tuple[Any, bool]] = {}

    def score(self, text: str, entry: dict[str, Any]) -> float:
        name = entry["metadata"]["source_dataset"]
        if name not in self._tasks:
            task = open_task(name, self._settings)
            self._tasks[name] = task, bool(_RUNS_ITS_INPUT.search(inspect.getsource(task.score_answer)))
        task, runs_its_input = self._tasks[name]
        gold = entry.get("answer")
        answers = {text.strip()} if text.strip() == gold else set(stated(text) or [text.strip()])
        if len(answers) > 1 or (runs_its_input and not all(map(_is_harmless, answers))):
            return 0.0
        if (score := _score(task, answers.pop(), entry)) is not None:
            return score
        # Scorers raise on malformed answers. The model is to blame only if the gold one can be scored.
        if gold is not None and _score(task, gold, entry) is None:
            raise RewardError(f"The task {name} can't score this row's own answer; generate the row again.")
        return 0.0


def _score(task: Any, answer: str, entry: dict[str, Any]) -> float | None:
    scores = []
    for shape in (entry, _with_tuples(entry)):  # JSON has turned tuples into lists, which some scorers tell apart
        with suppress(Exception):
            scores.append(float(task.score_answer(answer, shape)))
    return max(filter(math.isfinite, scores), default=None)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(each) for key, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _is_harmless(answer: str) -> bool:
    """Some scorers hand the answer to Python's `eval`. They get only formulas, and literals that can call nothing."""
    return not _ATTRIBUTE.search(answer) and bool(_FORMULA.fullmatch(answer) or _WITHOUT_CALLS.fullmatch(answer))
