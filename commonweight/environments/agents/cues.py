"""The tokens that are put before each turn. Episodes and the warm-up's traces both take them from here."""

from collections.abc import Sequence
from dataclasses import dataclass

from commonweight.environments import budgets
from commonweight.environments.agents.dialects import dialect_of
from commonweight.environments.agents.toolbox import CUT_MARK, Tool
from commonweight.environments.budget_config import BudgetConfig
from commonweight.environments.chat import Chat
from commonweight.environments.config import EnvironmentConfig
from commonweight.environments.rows import Message, with_system

_MOST_CHARACTERS_PER_TOKEN = 16  # so that a huge result is not tokenized whole


@dataclass(frozen=True)
class Cue:
    """`opened` says that `tokens` have begun a thought."""

    tokens: list[int]
    opened: bool


class Cues:
    def __init__(self, config: EnvironmentConfig, budget: BudgetConfig, chat: Chat) -> None:
        self._config = config
        self._budget = budget
        self.chat = chat
        self.dialect = dialect_of(chat)

    def first(self, messages: list[Message], tools: Sequence[Tool], budget: int | None) -> Cue:
        messages = with_system(self._config.system, messages)
        text = self.dialect.opening(budgets.with_budget(self._budget, budget, messages), tools)
        return Cue(self.chat.encode(text + budgets.prefill(self._budget, budget)), self._opens(text, budget))

    def next(self, heard: Sequence[Message], stopped: bool, budget: int | None) -> Cue:
        """`heard` answers the last turn: tools' results, or one message of the user's."""
        text = self._bridge(heard, stopped)
        return Cue(self.chat.encode_more(text + budgets.prefill(self._budget, budget)), self._opens(text, budget))

    def stop_before(self, heard: Sequence[Message]) -> list[int]:
        """How a turn should end. Some models have one stop token for calls, and another for replies."""
        ending = self._bridge(heard, stopped=False).removesuffix(self._bridge(heard, stopped=True))
        return self.chat.encode_more(ending) or self.chat.stop[:1]

    def fitted(self, result: str) -> str:
        """Within `max_result_tokens`, and marked if it had to be cut."""
        limit = self._config.max_result_tokens
        head = result[: limit * _MOST_CHARACTERS_PER_TOKEN]
        tokens = self.chat.encode_more(self.chat.as_text(head))
        if head == result and len(tokens) <= limit:
            return result
        return self.chat.decode(tokens[:limit]).rstrip("\N{REPLACEMENT CHARACTER}") + CUT_MARK

    def _bridge(self, heard: Sequence[Message], stopped: bool) -> str:
        if heard[0]["role"] == "tool":
            return self.dialect.after_calls(heard, stopped)
        return self.dialect.after_reply(heard[0]["content"], stopped)

    def _opens(self, text: str, budget: int | None) -> bool:
        start = self._budget.think_start
        begun = start if text.rstrip().endswith(start) else ""
        return budgets.opens_thought(self._budget, begun + budgets.prefill(self._budget, budget), "")
