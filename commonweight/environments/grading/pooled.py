"""The rewards that may hang or crash on what a model writes, and so run in workers."""

import json
from pathlib import Path
from typing import Self

from commonweight.environments.grading.final_answers import holds_gold_answer
from commonweight.environments.grading.pool import Pool
from commonweight.environments.grading.reward import Attempt, Reward
from commonweight.environments.rows import Problem
from commonweight.environments.source_config import FormatConfig, SourceConfig
from commonweight.errors import RewardError, UsageError, WorkerError

TIME_LIMIT_S = 10.0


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

    def __init__(self, config: SourceConfig, time_limit_s: float = TIME_LIMIT_S) -> None:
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

    def __init__(self, config: SourceConfig) -> None:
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

    def __init__(self, spec: str, config: SourceConfig) -> None:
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
