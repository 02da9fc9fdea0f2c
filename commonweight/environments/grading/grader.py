"""Combines an environment's rewards by weight."""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from commonweight.environments.grading.reward import Attempt, Reward
from commonweight.environments.rewards import FunctionReward, MathReward
from commonweight.environments.rows import ANSWER_COLUMNS, Message, Problem
from commonweight.environments.source_config import SourceConfig
from commonweight.errors import UsageError


class Grade(Struct, frozen=True):
    """`accuracy` is the kind's own reward, and `reward` the weighted sum of `parts`, which includes it."""

    reward: float
    accuracy: float
    parts: dict[str, float]


class Grader:
    def __init__(self, config: SourceConfig, own: Reward | str | None = None) -> None:
        self._name = "reward" if config.reward else config.kind
        self._worker = FunctionReward(config.reward) if config.reward else MathReward()
        self._own = own if isinstance(own, Reward) and not config.reward else None
        self.needs_answer = self._own.needs_answer if self._own else not config.reward
        self.judges_turns = False

    async def __aenter__(self) -> Self:
        await (self._own or self._worker).__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await (self._own or self._worker).__aexit__(*exception)

    def check(self, problem: Problem) -> None:
        if self.needs_answer and problem.answer is None:
            names = " or ".join(map(repr, ANSWER_COLUMNS))
            raise UsageError(f"{problem.row.place} has no answer under {names}; fill it in, or set answer_column.")
        if self._own:
            self._own.check(problem)

    async def grade(
        self,
        problem: Problem,
        completion: str,
        answer: str,
        *,
        conversation: Sequence[Message] | None = None,
        accuracy: float | None = None,
    ) -> Grade:
        if accuracy is None and self._own:
            accuracy = await self._own.score(Attempt(problem, completion, answer, list(conversation or [])))
        elif accuracy is None:
            accuracy = await self._worker.score(completion if self._name == "reward" else answer, problem)
        return Grade(accuracy, accuracy, {self._name: accuracy})

    async def grade_turn(self, problem: Problem, conversation: Sequence[Message]) -> Grade | None:
        return None
