"""Draws training tasks: environments by weight, and within each, solved and hopeless problems less often.

A resume first draws again what was drawn but never trained on or given up, and then goes on from where it was.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from commonweight.environments.config import SamplingConfig
from commonweight.environments.curriculum import Curriculum, Deck
from commonweight.ledger.draws import Draws

# Old results fade as the model changes. That also leaves every problem about a tenth of its chance, or more.
_KEPT_OF_EARLIER_RESULTS = 0.8


@dataclass(frozen=True)
class Draw:
    """`turn` counts its deck's draws since this launch. `problem` names its row by content."""

    deck: Deck
    number: int
    turn: int
    problem: bytes

    @property
    def name(self) -> str:
        return f"train/{self.deck.name}/{self.number}"


class Drawing:
    def __init__(self, curriculum: Curriculum, sampling: SamplingConfig, draws: Draws) -> None:
        self._sampling = sampling
        self._draws = draws
        self._mix = curriculum.mix()
        self._coming = {deck: self._draw_from(deck) for deck in curriculum.decks}

    def draw(self) -> Draw:
        return next(self._coming[next(self._mix)])

    def record(self, draw: Draw, accuracies: Sequence[float]) -> None:
        """Scores beyond 0 to 1, as a reward model gives, say nothing of passing."""
        if all(0 <= accuracy <= 1 for accuracy in accuracies):
            passes, tries = (_KEPT_OF_EARLIER_RESULTS * each for each in self._draws.results(draw.problem))
            self._draws.set_results(draw.problem, passes + sum(accuracies), tries + len(accuracies))

    def _draw_from(self, deck: Deck) -> Iterator[Draw]:
        turns = count()
        for number in self._draws.unsettled(deck.name):
            yield Draw(deck, number, next(turns), _problem(deck, number))
        for number in deck.numbers(self._draws.next_number(deck.name)):
            problem = _problem(deck, number)
            if not self._sampling.by_pass_rate or deck.chance(number, 1) < self._worth(problem):
                draw = Draw(deck, number, next(turns), problem)
                self._draws.add(deck.name, number, draw.name)
                yield draw

    def _worth(self, problem: bytes) -> float:
        """How likely a group is to hold both right and wrong answers, beside a problem that is solved half the time."""

        def mixed(pass_rate: float) -> float:
            return 1 - pass_rate**self._sampling.group_size - (1 - pass_rate) ** self._sampling.group_size

        passes, tries = self._draws.results(problem)
        return mixed((passes + 0.5) / (tries + 1)) / mixed(0.5)


def _problem(deck: Deck, number: int) -> bytes:
    content = json.dumps([deck.name, deck.row(number).fields], default=str)
    return hashlib.sha256(content.encode()).digest()[:16]
