"""The `search` kind: questions over the user's passages, where the turn that first finds the answer is rewarded."""

import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from msgspec.structs import replace

from commonweight.environments.agents.partner import Partner
from commonweight.environments.agents.passages import NOTHING_FOUND, Passages, spaced
from commonweight.environments.agents.toolbox import CUT_MARK, ERROR_MARK, Toolbox
from commonweight.environments.agents.tools import Tools
from commonweight.environments.data import open_file, open_rows
from commonweight.environments.data.spool import Spool
from commonweight.environments.grading.matching import ExactReward
from commonweight.environments.rows import Message, Problem, Row
from commonweight.errors import UsageError

_TEXT_COLUMNS = ("context", "text", "contents", "passage")
_SQUAD_LEVELS = {"data": "article", "paragraphs": "paragraph", "qas": "question"}
_ARTICLES = {"a", "an", "the"}


class Search(Tools):
    def preview(self, problem: Problem) -> Partner:
        return _Searcher(problem, self.toolboxes)

    def _read_rows(self) -> tuple[Sequence[Row], Sequence[Row]]:
        config = self.config
        training = open_rows(config)
        held_out = open_rows(replace(config, eval_rows=sys.maxsize), held_out=True)  # all, for their passages
        passages = _passages(open_file(config.passages) if config.passages else chain(training, held_out))
        self.toolboxes.append(Passages(passages, config.search_results, config.tool_timeout_s))
        if not (questions := Spool(_answerable(training))):
            raise UsageError(f"{config.data} has no question that can be answered; check that it is the right file.")
        return questions, list(islice(_answerable(held_out), config.eval_rows))

    def _check_rows(self) -> None:
        self._grade_by(ExactReward(bare_words))


class _Searcher(Partner):
    """Finding the answer pays once, so that there is nothing to gain by searching again."""

    def __init__(self, problem: Problem, toolboxes: Sequence[Toolbox]) -> None:
        super().__init__(problem.messages, toolboxes)
        self._answers = [f" {words} " for answer in problem.answers if (words := bare_words(answer))]
        self._paid = False
        self.counts["useful_calls"] = 0

    def hear(self, messages: Sequence[Message]) -> None:
        for message in messages:
            text = message["content"].removesuffix(CUT_MARK)
            # An error may quote what the model wrote, and so may any other tool.
            if message.get("name") == "search" and not text.startswith((ERROR_MARK, NOTHING_FOUND)):
                words = f" {bare_words(text)} "
                self.counts["useful_calls"] += any(answer in words for answer in self._answers)

    async def end_turn(self) -> tuple[float, bool]:
        paid_before, self._paid = self._paid, self.counts["useful_calls"] > 0
        return float(self._paid and not paid_before), False


def bare_words(text: str) -> str:
    """Without letter case, punctuation and articles, much as SQuAD compares answers."""
    text = spaced(unicodedata.normalize("NFKC", text).casefold())
    words = "".join(" " if unicodedata.category(c)[0] in "PS" else c for c in text).split()
    return " ".join([word for word in words if word not in _ARTICLES] or words)


def _unnested(row: Row) -> Iterator[Row]:
    """SQuAD's file holds articles, which hold paragraphs, which hold questions. Any other row is left as it is."""
    for key, level in _SQUAD_LEVELS.items():
        inner = row.fields.get(key)
        if isinstance(inner, list) and inner and all(isinstance(each, dict) for each in inner):
            outer = {name: value for name, value in row.fields.items() if name != key}
            for number, each in enumerate(inner, 1):
                yield from _unnested(Row(outer | each, f"{row.place}, {level} {number}"))
            return
    yield row


def _answerable(rows: Iterable[Row]) -> Iterator[Row]:
    for row in chain.from_iterable(map(_unnested, rows)):
        answers = row.fields.get("answers")
        if [] not in (row.fields.get("qas"), answers.get("text") if isinstance(answers, dict) else answers):
            yield row


def _passages(rows: Iterable[Row]) -> Iterator[str]:
    for row in chain.from_iterable(map(_unnested, rows)):
        text, title = row.column(*_TEXT_COLUMNS), row.column("title")
        if not isinstance(text, str):
            raise UsageError(
                f"{row.place} has no passage under {' or '.join(map(repr, _TEXT_COLUMNS))}; "
                "fill it in, or name a file of them as `passages`."
            )
        yield f"{title.replace('_', ' ')}: {text}" if isinstance(title, str) else text
