"""Draws training tasks: environments by weight, and within each, solved and hopeless problems less often.

A resume first draws again what was drawn but never trained on or given up, and then goes on from where it was.

Keeps enough tasks in play to feed the trainer, and queues the groups that have something to teach.
"""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from weakref import WeakKeyDictionary

from commonweight.coordinator.buffer import QueuedGroup, RolloutBuffer
from commonweight.coordinator.episodes import GroupRunner
from commonweight.coordinator.scheduler import ActiveTask
from commonweight.environments.config import SamplingConfig
from commonweight.environments.curriculum import Curriculum, Deck
from commonweight.errors import CommonweightError, RewardError, UsageError
from commonweight.ledger.draws import Draws
from commonweight.ledger.records import Drop, Failure, Group
from commonweight.ledger.writer import Ledger
from commonweight.runtime.tasks import Change, task_group
from commonweight.verification.standing import Standings

# Old results fade as the model changes. That also leaves every problem about a tenth of its chance, or more.
_KEPT_OF_EARLIER_RESULTS = 0.8


_MAX_FAILURES_IN_A_ROW = 20
_FAILURES_REMEMBERED = 1024
_TICK_S = 1.0  # a slow task gives up its place without anybody being told


log = logging.getLogger(__name__)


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


class TaskSampler:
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


class TaskRunner:
    def __init__(
        self,
        curriculum: Curriculum,
        sampling: SamplingConfig,
        player: GroupRunner,
        batcher: RolloutBuffer,
        standings: Standings,
        ledger: Ledger,
        change: Change,
    ) -> None:
        self._drawing = TaskSampler(curriculum, sampling, ledger.draws)
        self._sampling = sampling
        self._player = player
        self._batcher = batcher
        self._standings = standings
        self._ledger = ledger
        self._change = change
        self._again: list[ActiveTask] = []
        self._draws: WeakKeyDictionary[ActiveTask, Draw] = WeakKeyDictionary()
        self._failed: deque[tuple[Deck, int]] = deque(maxlen=_FAILURES_REMEMBERED)
        self.flat_in_a_row = 0

    async def run(self) -> None:
        async with task_group() as group:
            while True:
                while self._again:
                    group.create_task(self._collect(self._again.pop()))
                if self._batcher.has_room():
                    with self._ledger.transaction():
                        while self._batcher.has_room():
                            group.create_task(self._collect(self._admit(self._drawing.draw())))
                await self._change.wait(_TICK_S)

    def retry_unusable_groups(self) -> None:
        """Lease again the tasks of queued groups that have gone stale, or that a banned node had a part in."""
        banned = self._batcher.remove_touched_by(set(self._standings.bans))
        for group in [*banned, *self._batcher.remove_stale()]:
            self._ledger.add(Drop(group.id, "banned" if group in banned else "stale", group.lengths))
            self._batcher.retry(group.job)
            self._again.append(group.job)
            self._change.notify()

    def _admit(self, draw: Draw) -> ActiveTask:
        job = ActiveTask(draw.name, self._sampling.temperature, first_attempt=self._ledger.attempts(draw.name))
        config = draw.deck.environment.config
        self._batcher.admit(job, config.max_lag, config.multi_turn)
        self._draws[job] = draw
        return job

    async def _collect(self, job: ActiveTask) -> None:
        draw = self._draws[job]
        try:
            task = draw.deck.task(draw.number)
            episodes, scored = await self._player.play(task, job, self._sampling.group_size)
        except (RewardError, UsageError) as error:
            self._give_up(job, draw, error)
        else:
            flat, max_lag = self._batcher.is_flat(scored), draw.deck.environment.config.max_lag
            record = Group(job.name, task.place, task.budget, scored, "flat" if flat else "queued", max_lag)
            with self._ledger.transaction():
                cid = self._ledger.add_group(record)
                self._drawing.record(draw, [episode.accuracy for episode in scored])
            if flat:
                self._batcher.close(job)
            else:
                self._batcher.enqueue(QueuedGroup(cid, record, job, episodes))
            self.flat_in_a_row = self.flat_in_a_row + 1 if flat else 0
        self._change.notify()

    def _give_up(self, job: ActiveTask, draw: Draw, error: CommonweightError) -> None:
        def has_failed(turn: int) -> bool:
            return (draw.deck, turn) in self._failed

        # In the order drawn, not finished: a task that can't be posed fails long before a good one ends.
        self._failed.append((draw.deck, draw.turn))
        neighbours = (takewhile(has_failed, count(draw.turn + way, way)) for way in (-1, 1))
        if 1 + sum(1 for side in neighbours for _ in side) >= _MAX_FAILURES_IN_A_ROW:
            raise type(error)(f"{_MAX_FAILURES_IN_A_ROW} tasks in a row failed, the last like this: {error}")
        log.warning("Skipping a task. %s", error)
        self._ledger.add_group(Failure(job.name, str(error)))
        self._batcher.close(job)
