"""A row of a user's data, and the problem that it poses."""

import math
import re
from typing import Any

from msgspec import Struct

PROMPT_COLUMNS = ("question", "problem", "prompt", "messages")
ANSWER_COLUMNS = ("answer", "solution", "answers")
COMPLETION_COLUMNS = ("completion", "response", "output")

MAX_ROW_CHARACTERS = 4_000_000
# Files that were joined have a byte-order mark on any line, and DOS tools end a file with Ctrl-Z.
MARKS = "\ufeff\x1a"
FENCE = re.compile(r"```\w*[ \t]*$", re.MULTILINE)  # around data that was copied from a chat or a README

Message = dict[str, Any]  # `role` and `content`, and perhaps `tool_calls`, `name` and `tool_call_id`


class Row(Struct, frozen=True):
    """One record of a data set. `place` names its file and line, for messages."""

    fields: dict[str, Any]
    place: str

    def column(self, *names: str) -> Any | None:
        """Return the value under the first of `names`, in any letter case, that isn't null or blank.

        A dot reaches into an object, as in "reward_model.ground_truth".
        """
        alike = None
        for name in names:
            if not _is_blank(value := self.fields.get(name)):
                return value
            alike = alike or {column_key(key): value for key, value in self.fields.items() if not _is_blank(value)}
            if (value := alike.get(column_key(name))) is not None:
                return value
            outer, dot, inner = name.partition(".")
            nested = alike.get(column_key(outer)) if dot else None
            if isinstance(nested, dict) and (value := Row(nested, self.place).column(inner)) is not None:
                return value
        return None


class Problem(Struct, frozen=True):
    """A row's prompt and gold answer.

    `aliases` are further answers that count as right. With `choices`, an answer is an option's letter.
    """

    messages: list[Message]
    answer: str | None
    row: Row
    aliases: list[str] = []
    choices: list[str] = []

    @property
    def answers(self) -> list[str]:
        return [] if self.answer is None else [self.answer, *self.aliases]


def with_system(system: str | None, messages: list[Message]) -> list[Message]:
    """Return `messages` with `system` as their system message, unless they have one."""
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def column_key(name: str) -> str:
    return name.strip().casefold()


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN
