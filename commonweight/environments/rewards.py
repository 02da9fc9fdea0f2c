"""Graders. Each runs in a worker that is killed at a time limit, and raises `RewardError` when it has no score."""

import asyncio
import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from commonweight.environments.rows import ANSWER_COLUMNS, Problem
from commonweight.errors import CommonweightError, RewardError, UsageError, WorkerError
from commonweight.runtime.workers import Worker

_SERVICES = "commonweight.environments.grading.services"


class Reward(ABC):
    """Entering starts the worker, so that a reward that can't be loaded fails before any work is done."""

    def __init__(self, service: str, time_limit_s: float, *arguments: object) -> None:
        self._worker = Worker("reward", f"{_SERVICES}:{service}", time_limit_s, *arguments)
        self._time_limit_s = time_limit_s
        self._queue = asyncio.Lock()
        self._closed = False

    async def __aenter__(self) -> Self:
        self._closed = False
        await self._worker.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        await self._worker.stop()
        async with self._queue:  # a call may have been starting a new worker
            await self._worker.stop()

    @abstractmethod
    async def score(self, completion: str, problem: Problem) -> float: ...

    async def _score_in_time(self, completion: str, reference: str, place: str) -> float | None:
        """None if time ran out. Neither the queue nor a new worker's start counts against the limit."""
        async with self._queue:
            if self._closed:
                raise RewardError(f"{place}: The reward was shut down before it gave a score.")
            try:
                await self._worker.start()
                async with asyncio.timeout(self._time_limit_s):
                    return await self._worker.call("score", completion, reference, returns=float)
            except TimeoutError:
                return None
            except CommonweightError as error:
                raise RewardError(f"{place}: {error}") from None


class MathReward(Reward):
    """1 for the gold answer and 0 for any other, including one that takes too long to evaluate."""

    def __init__(self, time_limit_s: float = 10.0) -> None:
        super().__init__("MathService", time_limit_s)

    async def score(self, completion: str, problem: Problem) -> float:
        place = problem.row.place
        if problem.answer is None:
            names = " or ".join(map(repr, ANSWER_COLUMNS))
            raise RewardError(f"{place} has no text or number under {names}; add one, or set answer_column.")
        score = await self._score_in_time(completion, problem.answer, place)
        if score is not None:
            return score
        # The model is to blame only if the gold answer can be compared with a harmless one.
        if await self._score_in_time("1/7", problem.answer, place) is None:
            raise RewardError(f"{place}: The gold answer takes over {self._time_limit_s:g} s to evaluate; simplify it.")
        return 0.0


class FunctionReward(Reward):
    """`spec` is "rewards.py:score", naming a plain or async `score(completion: str, row: dict) -> float`."""

    def __init__(self, spec: str, time_limit_s: float = 60.0) -> None:
        path, _, name = spec.rpartition(":")
        if not path or not name.isidentifier():
            raise UsageError(f'The reward {spec!r} must name a file and a function in it, like "rewards.py:score".')
        super().__init__("FunctionService", time_limit_s, Path(path).absolute(), name)
        self._title = f"{Path(path).name}:{name}"

    async def __aenter__(self) -> Self:
        try:
            return await super().__aenter__()
        except WorkerError as error:
            raise UsageError(f"The reward {self._title} crashed as it loaded; mend the file. {error}") from None

    async def score(self, completion: str, problem: Problem) -> float:
        row = problem.row
        # As JSON, because MessagePack has no integers beyond 64 bits.
        score = await self._score_in_time(completion, json.dumps(row.fields), row.place)
        if score is None:
            raise RewardError(
                f"{row.place}: The reward {self._title} took over {self._time_limit_s:g} s; make it return sooner."
            )
        return score
