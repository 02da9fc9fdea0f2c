"""The user's worked examples, for the supervised warm-up. They are posed exactly as tasks are."""

from pathlib import Path

from commonweight.environments.budgets import read_reply
from commonweight.environments.chat import Chat
from commonweight.environments.curriculum import shuffled
from commonweight.environments.data import open_file
from commonweight.environments.interface import TaskSource
from commonweight.environments.rows import Row
from commonweight.errors import UsageError

_COMPLETION_COLUMNS = ("completion", "response", "output")


class Traces:
    def __init__(self, path: Path, environment: TaskSource) -> None:
        self._rows = open_file(path)
        self._environment = environment
        for row in self._rows:
            environment.problem(row)
            _completion(row)
            _budget(row)

    def draw(self, number: int, chat: Chat, seed: int) -> tuple[list[int], list[int]]:
        """A prompt and the tokens to imitate after it."""
        epoch, position = divmod(number, len(self._rows))
        row = self._rows[int(shuffled(len(self._rows), seed, epoch)[position])]
        completion = chat.encode(_completion(row))
        config, budget = self._environment.budget, _budget(row)
        if config.mode == "off":
            budget = None
        elif budget is None:
            # A trace that names no budget teaches that its own length is what was asked for.
            budget = read_reply(config, completion, chat.decode, opened=False).thinking_tokens
        return self._environment.pose(row, budget, chat).prompt, completion + chat.stop[:1]


def _completion(row: Row) -> str:
    completion = row.column(*_COMPLETION_COLUMNS)
    if not isinstance(completion, str):
        raise UsageError(f"{row.place} has no text under 'completion'; a trace needs the reply to imitate.")
    return completion


def _budget(row: Row) -> int | None:
    budget = row.column("budget")
    if budget is None:
        return None
    digits = str(budget).strip().removesuffix(".0")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10):
        raise UsageError(f"{row.place} has a budget of {budget!r}; write a whole number of tokens.")
    return int(digits)
