"""What passes between an environment and the coordinator."""

from typing import Protocol

from msgspec import Struct


class Sampler(Protocol):
    """One episode's access to the swarm."""

    async def __call__(self, new_tokens: list[int], max_tokens: int, stop: list[int]) -> list[int]:
        """Append `new_tokens` to the episode and sample a turn after them. It has been replayed when it returns."""


class Score(Struct, frozen=True):
    """`accuracy` is the task's own reward, and `reward` that less the cost of missing the budget."""

    reward: float
    accuracy: float
    thinking_tokens: int
    cut_off: bool


class Task(Protocol):
    """One problem with one thinking budget."""

    @property
    def place(self) -> str:
        """Where the problem stands in the user's data."""

    @property
    def prompt(self) -> list[int]:
        """Of its first turn."""

    @property
    def budget(self) -> int | None: ...

    async def play(self, sample: Sampler) -> Score:
        """Run one episode. Raises `RewardError` if it can't be scored."""
