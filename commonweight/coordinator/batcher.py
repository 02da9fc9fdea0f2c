"""Which groups go into which step. No I/O: the time is handed in.

`max_lag` is enforced here and nowhere else: a batch for step s holds no turn sampled before step s - max_lag. Limiting
the tasks in flight only keeps groups from going stale for nothing.
"""

from dataclasses import dataclass

from commonweight.coordinator.episodes import Episode
from commonweight.coordinator.scheduler import Job
from commonweight.ledger.records import Group
from commonweight.protocol.ids import Cid, PeerId
from commonweight.trainer.advantages import group_advantages
from commonweight.trainer.config import TrainConfig
from commonweight.trainer.interface import TrainedEpisode, TrainedTurn

PATIENCE_S = 300.0


@dataclass(eq=False, frozen=True)
class QueuedGroup:
    id: Cid
    record: Group
    job: Job
    episodes: list[Episode]

    @property
    def step(self) -> int:
        """Of the oldest policy that ended one of its episodes. Turns before those can be masked instead."""
        return min(episode.turns[-1].step for episode in self.episodes)

    @property
    def nodes(self) -> set[PeerId]:
        return {turn.node for episode in self.episodes for turn in episode.turns}

    @property
    def lengths(self) -> list[int]:
        return [sum(len(turn.tokens) for turn in episode.turns) for episode in self.episodes]


class Batcher:
    def __init__(self, config: TrainConfig, step: int, last_step: int) -> None:
        self._config = config
        self.step = step
        self._last_step = last_step
        self._open: set[Job] = set()  # from admission until trained on or given up
        self._retried: set[Job] = set()
        self._queue: list[QueuedGroup] = []
        self._held_since: float | None = None

    @property
    def queued(self) -> int:
        return len(self._queue)

    def has_room(self) -> bool:
        steps_ahead = min(self._config.max_lag + 1, self._last_step - self.step)
        return len(self._open) < steps_ahead * self._config.groups_per_step

    def admit(self, job: Job) -> None:
        due = self.step + len(self._open) // self._config.groups_per_step
        job.min_step = max(due - self._config.max_lag, 0)
        self._open.add(job)

    def retry(self, job: Job) -> None:
        job.min_step = self.step
        self._retried.add(job)

    def close(self, job: Job) -> None:
        self._open.discard(job)
        self._retried.discard(job)

    def enqueue(self, group: QueuedGroup) -> None:
        self._retried.discard(group.job)
        self._queue.append(group)

    def remove_stale(self) -> list[QueuedGroup]:
        return self._remove([group for group in self._queue if self._is_stale(group.step)])

    def remove_touched_by(self, nodes: set[PeerId]) -> list[QueuedGroup]:
        return self._remove([group for group in self._queue if group.nodes & nodes])

    def take(self, now: float) -> list[QueuedGroup] | None:
        """The oldest groups, if a batch is ready."""
        fresh = [group for group in self._queue if not self._is_stale(group.step)]
        if len(fresh) < self._config.groups_per_step:
            return None
        # A task that went stale once would again after this step: long thoughts must not be starved out.
        if any(self._is_stale(job.min_step - 1) for job in self._retried):
            self._held_since = now if self._held_since is None else self._held_since
            if now - self._held_since < PATIENCE_S:
                return None
            self._retried = {job for job in self._retried if not self._is_stale(job.min_step - 1)}
        self._held_since = None
        fresh.sort(key=lambda group: (group.step, group.job.arrival))
        return self._remove(fresh[: self._config.groups_per_step])

    def episodes(self, batch: list[QueuedGroup]) -> list[TrainedEpisode]:
        episodes = []
        for group in batch:
            rewards = [scored.reward for scored in group.record.episodes]
            advantages = group_advantages(rewards, self._config.scale_advantages)
            for episode, advantage in zip(group.episodes, advantages, strict=True):
                turns = [
                    TrainedTurn(start, turn.logprobs, advantage)
                    for start, turn in zip(episode.starts, episode.turns, strict=True)
                    if not self._is_stale(turn.step)
                ]
                episodes.append(TrainedEpisode(episode.tokens, turns, group.job.temperature))
        return episodes

    def finish_step(self, batch: list[QueuedGroup]) -> None:
        self.step += 1
        for group in batch:
            self.close(group.job)

    def _is_stale(self, sampled_at_step: int) -> bool:
        return self.step - sampled_at_step > self._config.max_lag

    def _remove(self, groups: list[QueuedGroup]) -> list[QueuedGroup]:
        self._queue = [group for group in self._queue if group not in groups]
        return groups
