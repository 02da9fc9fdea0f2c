"""The rewards that may hang or crash on what a model writes, and so run in workers."""

import asyncio
import faulthandler
import inspect
import json
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from commonweight.environments.config import EnvironmentConfig, FormatConfig
from commonweight.environments.grading.extraction import holds_gold_answer
from commonweight.environments.grading.rewards import Attempt, Reward
from commonweight.environments.rows import Problem
from commonweight.environments.user_code import describe, finite, load_module
from commonweight.errors import CommonweightError, RewardError, UsageError, WorkerError
from commonweight.runtime.workers import Worker

_SERVICES = "commonweight.environments.grading.pooled"
_PATIENCE_S = 0.25  # a worker takes seconds to start, so a short queue is no reason for another

TIME_LIMIT_S = 10.0

_SIGNATURE = "score(completion: str, row: dict) -> float"


class Pool:
    """One worker starts at once, so that a reward that can't be loaded fails early. The others start when needed."""

    def __init__(self, service: str, size: int, time_limit_s: float, *arguments: object) -> None:
        self.time_limit_s = time_limit_s
        self._workers = [Worker("reward", f"{_SERVICES}:{service}", time_limit_s, *arguments) for _ in range(size)]
        self._unused: list[Worker] = []
        self._idle: asyncio.LifoQueue[Worker] = asyncio.LifoQueue()
        self._open = False

    async def __aenter__(self) -> Self:
        first, *self._unused = self._workers
        await first.start()
        self._idle = asyncio.LifoQueue()
        self._idle.put_nowait(first)
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        for worker in self._workers:
            await worker.stop()

    async def score(self, place: str, *arguments: object) -> float | None:
        """None if time ran out. Neither the queue nor a new worker's start counts against the limit."""
        worker = await self._take()
        try:
            if self._open:
                await worker.start()
            if not self._open:
                await worker.stop()
                raise RewardError("The reward was shut down before it gave a score.")
            async with asyncio.timeout(self.time_limit_s):
                return await worker.call("score", *arguments, returns=float)
        except TimeoutError:
            return None
        except CommonweightError as error:
            raise RewardError(f"{place}: {error}") from None
        finally:
            self._idle.put_nowait(worker)

    async def _take(self) -> Worker:
        if self._unused:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_S):
                    return await self._idle.get()
        return self._unused.pop() if self._unused else await self._idle.get()


class _PooledReward(Reward):
    _pool: Pool

    async def __aenter__(self) -> Self:
        await self._pool.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._pool.__aexit__(*exception)

    async def _score_against(self, reference: object, answer: str, harmless: str, place: str) -> float:
        """An answer that takes too long is wrong, provided that a `harmless` one can be compared in time."""
        if not answer.strip():
            return 0.0
        score = await self._pool.score(place, answer, reference)
        if score is None and await self._pool.score(place, harmless, reference) is None:
            limit = self._pool.time_limit_s
            raise RewardError(f"{place}: The gold answer takes over {limit:g} s to evaluate; simplify it.")
        return score or 0.0


class MathReward(_PooledReward):
    needs_answer = True

    def __init__(self, config: EnvironmentConfig, time_limit_s: float = TIME_LIMIT_S) -> None:
        self._pool = Pool("MathService", config.reward_workers, time_limit_s)

    def check(self, problem: Problem) -> None:
        for answer in problem.answers:
            if not holds_gold_answer(answer):
                raise UsageError(
                    f"{problem.row.place} has the answer {answer[-60:]!r}, which is not mathematics; "
                    'write a number, LaTeX or \\text{words}, or set kind = "exact".'
                )

    async def score(self, attempt: Attempt) -> float:
        return await self._score_against(attempt.problem.answers, attempt.answer, "1/7", attempt.problem.row.place)


class GeneratedReward(_PooledReward):
    """Each reasoning-gym task has a scorer of its own, and some give part marks."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self._pool = Pool("GeneratedService", config.reward_workers, TIME_LIMIT_S, config.generator)

    def check(self, problem: Problem) -> None:
        if not isinstance(problem.row.column("metadata.source_dataset"), str):
            raise UsageError(f"{problem.row.place} names no task under metadata.source_dataset; keep its `metadata`.")

    async def score(self, attempt: Attempt) -> float:
        row = attempt.problem.row
        return await self._score_against(json.dumps(row.fields), attempt.answer, "0", row.place)


class FormatReward(_PooledReward):
    def __init__(self, config: FormatConfig, workers: int) -> None:
        self._config = config
        self._pool = Pool("PatternService", workers, TIME_LIMIT_S)

    async def __aenter__(self) -> Self:
        return await super().__aenter__() if self._config.pattern else self

    async def score(self, attempt: Attempt) -> float:
        answer, place = attempt.answer.strip(), attempt.problem.row.place
        if not answer or (self._config.thinking and answer == attempt.completion.strip()):
            return 0.0
        score = await self._pool.score(place, answer, self._config.pattern) if self._config.pattern else 1.0
        if score is None:
            raise RewardError(f"{place}: The format's pattern took over {TIME_LIMIT_S:g} s to match; simplify it.")
        return score


class FunctionReward(_PooledReward):
    """`spec` is "rewards.py:score", naming a plain or async `score(completion: str, row: dict) -> float`."""

    def __init__(self, spec: str, config: EnvironmentConfig) -> None:
        path, _, self.name = spec.rpartition(":")
        if not path or not self.name.isidentifier():
            raise UsageError(f'The reward {spec!r} must name a file and a function in it, like "rewards.py:score".')
        self._title = f"The reward {Path(path).name}:{self.name}"
        arguments = Path(path).absolute(), self.name
        self._pool = Pool("FunctionService", config.reward_workers, config.reward_timeout_s, *arguments)

    async def __aenter__(self) -> Self:
        try:
            return await super().__aenter__()
        except WorkerError as error:
            raise UsageError(f"{self._title} crashed as it loaded; mend the file. {error}") from None

    async def score(self, attempt: Attempt) -> float:
        row = attempt.problem.row
        # As JSON, because MessagePack has no integers beyond 64 bits.
        score = await self._pool.score(row.place, attempt.completion, json.dumps(row.fields))
        if score is None:
            raise RewardError(
                f"{row.place}: {self._title} took over {self._pool.time_limit_s:g} s; "
                "make it return sooner, or raise `reward_timeout_s`."
            )
        return score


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
        from commonweight.environments.generated import Scorers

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
