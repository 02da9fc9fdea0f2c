"""What every reward is given, and what it must do."""

from abc import ABC, abstractmethod
from typing import Self

from msgspec import Struct

from commonweight.environments.rows import Message, Problem


class Attempt(Struct, frozen=True):
    """`completion` is all the sampled text, and `answer` what follows the thinking.

    `conversation` runs from the prompt to the last reply, without the thinking.
    """

    problem: Problem
    completion: str
    answer: str
    conversation: list[Message]


class Reward(ABC):
    """Entering starts whatever it needs, so that one that can't be loaded fails before any work is done."""

    needs_answer = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    def check(self, problem: Problem) -> None:
        """Raises `UsageError` if no attempt at `problem` could be scored. It is called for every row, so is quick."""
        return

    @abstractmethod
    async def score(self, attempt: Attempt) -> float:
        """Raises `RewardError` if there is no score to give."""
