"""Scans the data for prompts that are too long, and for held-out rows that are trained on too."""

import asyncio
import json
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct

from commonweight.environments.chat import Chat
from commonweight.environments.curriculum import Curriculum
from commonweight.environments.interface import TaskSource
from commonweight.environments.rows import Row
from commonweight.errors import UsageError
from commonweight.runtime.terminal import Progress

_ROWS_AT_A_TIME = 256

log = logging.getLogger(__name__)


class Survey(Struct, frozen=True):
    rows: int
    held_out_rows: int
    too_long: int
    held_out_too_long: int
    held_out_in_training: int


async def survey(curriculum: Curriculum, chat: Chat, context_length: int, max_tokens: int) -> Survey:
    """Count and warn of both, and mark the rows that are too long, so that they are never drawn."""
    decks, held_out, repeated = curriculum.decks, _held_out_by_question(curriculum), list[tuple[str, str]]()
    fault = f"leave no room for {max_tokens} more tokens in the model's context of {context_length}"
    rows = sum(len(deck.environment.training_rows) for deck in decks)
    held_out_rows = sum(len(deck.environment.held_out_rows) for deck in decks)
    progress = Progress("Checking prompts", rows)
    for deck in decks:
        environment = deck.environment
        is_too_long = _length_test(environment, chat, context_length - max_tokens)
        for index, row in enumerate(environment.training_rows):
            if is_too_long(row):
                deck.too_long.add(index)
            elif held_out:
                repeated += [(place, row.place) for place in held_out.pop(_question(environment, row), [])]
            if not index % _ROWS_AT_A_TIME:
                await asyncio.sleep(0)
            progress.advance()
        deck.held_out_too_long = {index for index, row in enumerate(environment.held_out_rows) if is_too_long(row)}
        if len(deck.too_long) == len(environment.training_rows):
            first = environment.training_rows[0].place
            raise UsageError(f"All prompts from {first} on {fault}; shorten them, or lower sampling.max_tokens.")
        _warn_of(deck.too_long, environment.training_rows, fault)
        _warn_of(deck.held_out_too_long, environment.held_out_rows, fault)
    if repeated:
        log.warning(
            "%d of %d held-out rows are also trained on, which will flatter the scores; the first is %s, as %s.",
            *(len(repeated), held_out_rows, *repeated[0]),
        )
    too_long, held_out_too_long = sum(len(d.too_long) for d in decks), sum(len(d.held_out_too_long) for d in decks)
    return Survey(rows, held_out_rows, too_long, held_out_too_long, len(repeated))


def _warn_of(too_long: set[int], rows: Sequence[Row], fault: str) -> None:
    if too_long:
        first = rows[min(too_long)].place
        log.warning("%d of %d prompts %s, and are left out; the first is %s.", len(too_long), len(rows), fault, first)


def _length_test(environment: TaskSource, chat: Chat, room: int) -> Callable[[Row], bool]:
    """Return a test of whether a row's prompt has over `room` tokens.

    Tokenizing a million prompts takes minutes. No token is shorter than a byte, so short rows are spared it.
    """

    def tokens(row: Row) -> int:
        return len(environment.make_task(row, environment.budget.budgets[-1], chat).prompt)

    if _is_the_users_own(environment):  # only playing a row tells its prompt
        return lambda _: False
    # Whatever the template, the tools and the instructions add is in the first prompt too.
    surely_fits = room - tokens(environment.training_rows[0])
    return lambda row: len(json.dumps(row.fields, default=str)) > surely_fits and tokens(row) > room


def _held_out_by_question(curriculum: Curriculum) -> dict[str, list[str]]:
    places = defaultdict(list)
    for deck in curriculum.decks:
        for row in deck.environment.held_out_rows:
            places[_question(deck.environment, row)].append(row.place)
    places.pop("", None)
    return dict(places)


def _question(environment: TaskSource, row: Row) -> str:
    """Return a key for the row's question that ignores letter case, spacing and the system message."""
    if _is_the_users_own(environment):  # any column may be what sets a task apart
        return json.dumps(row.fields, default=str)
    texts = (str(each.get("content") or "") for each in environment.problem(row).messages if each["role"] != "system")
    return " ".join(unicodedata.normalize("NFKC", " ".join(texts)).casefold().split())


def _is_the_users_own(environment: TaskSource) -> bool:
    return ":" in environment.config.kind
