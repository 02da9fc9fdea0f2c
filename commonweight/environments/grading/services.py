"""The side of each reward that runs in a worker."""

import asyncio
import faulthandler
import importlib.util
import inspect
import json
import math
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from commonweight.errors import RewardError, UsageError

_SIGNATURE = "score(completion: str, row: dict) -> float"


class MathService:
    def __init__(self, time_limit_s: float) -> None:
        from commonweight.environments.grading.math_answers import is_right  # sympy is too slow to load for other rewards

        self._is_right = is_right
        self._time_limit_s = time_limit_s
        is_right(r"\boxed{\sqrt{2} + x}", r"\frac{1}{2}")  # the parser's slow first use belongs to start-up

    def score(self, completion: str, gold: str) -> float:
        with _last_resort(self._time_limit_s):
            return float(self._is_right(completion, gold))


class FunctionService:
    def __init__(self, time_limit_s: float, path: Path, name: str) -> None:
        self._time_limit_s = time_limit_s
        self._path = path
        self._title = f"The reward {path.name}:{name}"
        self._function = _load_function(path, name)
        self._runner = asyncio.Runner()  # one loop for all calls, as the function may keep a client open

    def score(self, completion: str, row_json: str) -> float:
        try:
            with _last_resort(self._time_limit_s):
                value = self._function(completion, json.loads(row_json))
                if inspect.isawaitable(value):
                    value = self._runner.get_loop().run_until_complete(value)
        except BaseException as error:
            raise RewardError(f"{self._title} raised {_describe(error, self._path)}; mend the function.") from None
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if math.isfinite(value):
                return float(value)
        raise RewardError(f"{self._title} returned {reprlib.repr(value)}; it must return a finite number.")


@contextmanager
def _last_resort(time_limit_s: float) -> Iterator[None]:
    """Our parent enforces the limit. Should it be killed first, this ends us even while C code holds the GIL."""
    faulthandler.dump_traceback_later(2 * time_limit_s + 5, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _load_function(path: Path, name: str) -> Callable[[str, dict[str, Any]], Any]:
    if not path.is_file():
        raise UsageError(f"There is no reward file {path}; check the path.")
    sys.path.insert(0, str(path.parent))
    loader = SourceFileLoader(f"user_{path.stem}" if path.stem in sys.modules else path.stem, str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException as error:
        raise UsageError(f"Loading {path} raised {_describe(error, path)}; mend the file.") from None
    function: Callable[[str, dict[str, Any]], Any] | None = getattr(module, name, None)
    if not callable(function):
        raise UsageError(f"{path} has no function {name!r}; define one like {_SIGNATURE}.")
    try:
        inspect.signature(function).bind("", {})
    except (TypeError, ValueError):
        raise UsageError(f"{name!r} in {path} must take two arguments, like {_SIGNATURE}.") from None
    return function


def _describe(error: BaseException, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    detail = " ".join(str(error).split())[:300]
    return type(error).__name__ + (f" ({detail})" if detail else "") + (f" at line {lines[-1]}" if lines else "")
