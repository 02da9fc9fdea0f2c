"""The class that users extend. It is public as `commonweight.Environment`, and imports nothing else of ours."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]


class Environment:
    """One episode, on one row of the data. Override what you need; any method but `__init__` may be `async`.

    The model is given `prompt()` and `tools()`. A turn that calls tools is answered with their results, and any other
    goes to `respond`. The episode ends when that returns None, when `done` is set, or at a limit.
    """

    row: dict[str, Any]
    messages: list[dict[str, Any]]
    """The conversation so far, without the thinking. It is kept up for you, and changing it changes nothing."""
    done = False
    """Set it, in a tool for example, to end the episode after this turn."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.row = row

    def prompt(self) -> MaybeAwaitable[str | list[dict[str, Any]] | None]:
        """The user's message, or a list of messages. None stands for the row's own prompt."""
        return None

    def tools(self) -> MaybeAwaitable[Sequence[Callable[..., Any]]]:
        """Typed functions or methods. The model reads their docstrings, and what they return or raise."""
        return []

    def respond(self, reply: str) -> MaybeAwaitable[str | None]:
        """What the user says to a reply that called no tool, or None to end the episode."""
        return None

    def turn_reward(self) -> MaybeAwaitable[float]:
        """For the turn that has just been answered. It counts for that turn and those before it."""
        return 0.0

    def reward(self, answer: str) -> MaybeAwaitable[float]:
        """For the whole episode. `answer` is the last reply, or "" if that called a tool.

        Without it, the answer is compared with the row's, or given to the config's `reward`.
        """
        raise NotImplementedError

    def close(self) -> MaybeAwaitable[None]:
        """Called last, however the episode has ended."""
        return None
