"""Keeps enough tasks in play to feed the trainer, and queues the groups that have something to teach."""

import logging
from collections.abc import Iterator
from itertools import count, takewhile

from commonweight.coordinator.batcher import Batcher, QueuedGroup
from commonweight.coordinator.episodes import Player
from commonweight.coordinator.scheduler import Job
from commonweight.environments.config import SamplingConfig
from commonweight.environments.curriculum import Curriculum
from commonweight.errors import CommonweightError, RewardError, UsageError
from commonweight.ledger.records import Drop, Failure, Group
from commonweight.ledger.writer import Ledger
from commonweight.runtime.tasks import Change, task_group
from commonweight.trainer.advantages import group_advantages
from commonweight.verification.standing import Standings

_PREFIX = "train/"
_MAX_FAILURES_IN_A_ROW = 20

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
        self._curriculum = curriculum
        self._sampling = sampling
        self._player = player
        self._batcher = batcher
        self._standings = standings
        self._ledger = ledger
        self._change = change
        self._again: list[Job] = []
        self._failed_draws: set[int] = set()
        self.flat_in_a_row = 0

    async def run(self) -> None:
        unsettled = self._unsettled_draws()
        async with task_group() as group:
            while True:
                while self._again:
                    group.create_task(self._collect(self._again.pop()))
                while self._batcher.has_room():
                    group.create_task(self._collect(self._admit(next(unsettled))))
                await self._change.wait()

    def retry_unusable_groups(self) -> None:
        """Lease again the tasks of queued groups that have gone stale, or that a banned node had a part in."""
        banned = self._batcher.remove_touched_by(set(self._standings.bans))
        for group in [*banned, *self._batcher.remove_stale()]:
            self._ledger.add(Drop(group.id, "banned" if group in banned else "stale", group.lengths))
            self._batcher.retry(group.job)
            self._again.append(group.job)
            self._change.notify()

    def _unsettled_draws(self) -> Iterator[int]:
        return (draw for draw in count() if not self._ledger.is_settled(_PREFIX + str(draw)))

    def _admit(self, draw: int) -> Job:
        name = _PREFIX + str(draw)
        job = Job(name, self._sampling.temperature, first_attempt=self._ledger.attempts(name))
        self._batcher.admit(job)
        return job

    async def _collect(self, job: Job) -> None:
        draw = int(job.name.removeprefix(_PREFIX))
        try:
            task = self._curriculum.task(draw)
            episodes, scored = await self._player.play(task, job, self._sampling.group_size)
        except (RewardError, UsageError) as error:
            self._give_up(job, draw, error)
        else:
            flat = not any(group_advantages([episode.reward for episode in scored], scale=False))
            record = Group(job.name, task.place, task.budget, scored, "flat" if flat else "queued")
            cid = self._ledger.add_group(record)
            if flat:
                self._batcher.close(job)
            else:
                self._batcher.enqueue(QueuedGroup(cid, record, job, episodes))
            self.flat_in_a_row = self.flat_in_a_row + 1 if flat else 0
        self._change.notify()

    def _give_up(self, job: Job, draw: int, error: CommonweightError) -> None:
        # In the order drawn, not finished: a task that can't be posed fails long before a good one ends.
        self._failed_draws.add(draw)
        neighbours = (takewhile(self._failed_draws.__contains__, count(draw + way, way)) for way in (-1, 1))
        if 1 + sum(1 for side in neighbours for _ in side) >= _MAX_FAILURES_IN_A_ROW:
            raise type(error)(f"{_MAX_FAILURES_IN_A_ROW} tasks in a row failed, the last like this: {error}")
        log.warning("Skipping a task. %s", error)
        self._ledger.add_group(Failure(job.name, str(error)))
        self._batcher.close(job)
