"""Keeps enough tasks in play to feed the trainer, and queues the groups that have something to teach."""

import logging
from collections import deque
from itertools import count, takewhile
from weakref import WeakKeyDictionary

from commonweight.coordinator.batcher import Batcher, QueuedGroup
from commonweight.coordinator.drawing import Draw, Drawing
from commonweight.coordinator.episodes import Player
from commonweight.coordinator.scheduler import Job
from commonweight.environments.config import SamplingConfig
from commonweight.environments.curriculum import Curriculum, Deck
from commonweight.errors import CommonweightError, RewardError, UsageError
from commonweight.ledger.records import Drop, Failure, Group
from commonweight.ledger.writer import Ledger
from commonweight.runtime.tasks import Change, task_group
from commonweight.verification.standing import Standings

_MAX_FAILURES_IN_A_ROW = 20
_FAILURES_REMEMBERED = 1024
_TICK_S = 1.0  # a slow task gives up its place without anybody being told

log = logging.getLogger(__name__)


class Collecting:
    def __init__(
        self,
        curriculum: Curriculum,
        sampling: SamplingConfig,
        player: Player,
        batcher: Batcher,
        standings: Standings,
        ledger: Ledger,
        change: Change,
    ) -> None:
        self._drawing = Drawing(curriculum, sampling, ledger.draws)
        self._sampling = sampling
        self._player = player
        self._batcher = batcher
        self._standings = standings
        self._ledger = ledger
        self._change = change
        self._again: list[Job] = []
        self._draws: WeakKeyDictionary[Job, Draw] = WeakKeyDictionary()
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

    def _admit(self, draw: Draw) -> Job:
        job = Job(draw.name, self._sampling.temperature, first_attempt=self._ledger.attempts(draw.name))
        config = draw.deck.environment.config
        self._batcher.admit(job, config.max_lag, config.multi_turn)
        self._draws[job] = draw
        return job

    async def _collect(self, job: Job) -> None:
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

    def _give_up(self, job: Job, draw: Draw, error: CommonweightError) -> None:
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
