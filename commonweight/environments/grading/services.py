"""The side of each pooled reward that runs in a worker."""

import asyncio
import faulthandler
import inspect
import json
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from commonweight.environments.user_code import describe, finite, load_module
from commonweight.errors import RewardError, UsageError

_SIGNATURE = "score(completion: str, row: dict) -> float"


class _Service(ABC):
    def __init__(self, time_limit_s: float) -> None:
        self._time_limit_s = time_limit_s

    def score(self, text: str, reference: Any) -> float:
        # Our parent enforces the limit. Should it be killed first, this ends us even while C code holds the GIL.
        faulthandler.dump_traceback_later(2 * self._time_limit_s + 5, exit=True)
        try:
            return self._score(text, reference)
        finally:
            faulthandler.cancel_dump_traceback_later()

    @abstractmethod
    def _score(self, text: str, reference: Any) -> float: ...


class MathService(_Service):
    def __init__(self, time_limit_s: float) -> None:
        from commonweight.environments.grading.math_answers import is_right  # sympy is slow to load

        super().__init__(time_limit_s)
        self._is_right = is_right
        is_right(r"\boxed{\sqrt{2} + x}", r"\frac{1}{2}")  # the parser's slow first use belongs to start-up

    def _score(self, answer: str, golds: list[str]) -> float:
        return float(any(self._is_right(answer, gold) for gold in golds))


class GeneratedService(_Service):
    def __init__(self, time_limit_s: float, settings: dict[str, Any]) -> None:
        from commonweight.environments.grading.generated_answers import Scorers

        super().__init__(time_limit_s)
        self._scorers = Scorers(settings)

    def _score(self, answer: str, row_json: str) -> float:
        return self._scorers.score(answer, json.loads(row_json))


class PatternService(_Service):
    def _score(self, answer: str, pattern: str) -> float:
        return float(re.search(pattern, answer, re.DOTALL) is not None)


class FunctionService(_Service):
    def __init__(self, time_limit_s: float, path: Path, name: str) -> None:
        super().__init__(time_limit_s)
        self._path = path
        self._title = f"The reward {path.name}:{name}"
        self._function = _load_function(path, name)
        self._runner = asyncio.Runner()  # one loop for all calls, as the function may keep a client open

    def _score(self, completion: str, row_json: str) -> float:
        try:
            value = self._function(completion, json.loads(row_json))
            if inspect.isawaitable(value):
                value = self._runner.get_loop().run_until_complete(value)
        except BaseException as error:
            raise RewardError(f"{self._title} raised {describe(error, self._path)}; mend the function.") from None
        if (number := finite(value)) is None:
            raise RewardError(f"{self._title} returned {reprlib.repr(value)}; it must return a finite number.")
        return number


def _load_function(path: Path, name: str) -> Callable[[str, dict[str, Any]], Any]:
    function: Callable[[str, dict[str, Any]], Any] | None = getattr(load_module(path), name, None)
    if not callable(function):
        raise UsageError(f"{path} has no function {name!r}; define one like {_SIGNATURE}.")
    try:
        inspect.signature(function).bind("", {})
    except (TypeError, ValueError):
        raise UsageError(f"{name!r} in {path} must take two arguments, like {_SIGNATURE}.") from None
    return function
