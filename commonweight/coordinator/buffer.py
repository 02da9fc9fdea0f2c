"""Which groups go into which step. No I/O: the time is handed in.

`max_lag` is enforced here and nowhere else: a batch for step s trains on no turn sampled before step s - max_lag. A
one-turn group with a stale turn is leased again. In longer episodes the stale turns are masked, and a slow one gives up
its place to another task. Limiting the tasks in flight only keeps groups from going stale for nothing.
"""

import statistics
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from commonweight.coordinator.episodes import Episode
from commonweight.coordinator.scheduler import ActiveTask
from commonweight.ledger.records import Group, ScoredEpisode
from commonweight.protocol.ids import Cid, PeerId
from commonweight.trainer.advantages import turn_advantages
from commonweight.trainer.config import TrainConfig
from commonweight.trainer.interface import TrainedEpisode, TrainedTurn

PATIENCE_S = 300.0
SLOW_S = 10.0  # a task is slow once it has been in play for this long, and for twice as long as tasks usually are
MAX_SLOW_STEPS = 4  # how many steps' worth of slow tasks may be in play beside the others


@dataclass(eq=False, frozen=True)
class QueuedGroup:
    id: Cid
    record: Group
    job: ActiveTask
    episodes: list[Episode]

    @cached_property
    def steps(self) -> set[int]:
        """Of the policies that sampled its turns."""
        return {turn.step for episode in self.episodes for turn in episode.turns}

    @property
    def step(self) -> int:
        """Of the oldest of them."""
        return min(self.steps)

    @cached_property
    def nodes(self) -> set[PeerId]:
        return {turn.node for episode in self.episodes for turn in episode.turns}

    @property
    def lengths(self) -> list[int]:
        return [sum(len(turn.tokens) for turn in episode.turns) for episode in self.episodes]


@dataclass
class _Admission:
    max_lag: int
    multi_turn: bool


class RolloutBuffer:
    def __init__(self, config: TrainConfig, step: int, last_step: int, at_risk: Callable[[], int] = lambda: 0) -> None:
        """`at_risk` counts the tasks that only newcomers hold. They may never come back, so take up no room."""
        self._at_risk = at_risk
        self._config = config
        self.step = step
        self._last_step = last_step
        self._open: dict[ActiveTask, _Admission] = {}  # from admission until trained on or given up
        self._retried: set[ActiveTask] = set()
        self._queue: dict[QueuedGroup, int] = {}  # with the step that its lag is counted from
        self._held_since: float | None = None
        self._now = 0.0
        self._playing_since: dict[
            ActiveTask, float | None
        ] = {}  # multi-turn tasks only; None until a node has taken one up
        self._usual_seconds: deque[float] = deque(maxlen=64)
        self._slow: set[ActiveTask] = set()

    @property
    def queued(self) -> int:
        return len(self._queue)

    def has_room(self) -> bool:
        steps_ahead = min(self._config.max_lag + 1, self._last_step - self.step)
        return self._places_taken() < steps_ahead * self._config.groups_per_step

    def admit(self, job: ActiveTask, max_lag: int | None = None, multi_turn: bool = False) -> None:
        """`max_lag` is the environment's own, if it has one."""
        max_lag = self._config.max_lag if max_lag is None else max_lag
        due = self.step + self._places_taken() // self._config.groups_per_step
        job.min_step = min(max(due - max_lag, 0), self.step)
        self._open[job] = _Admission(max_lag, multi_turn)
        if multi_turn:
            self._playing_since[job] = None

    def retry(self, job: ActiveTask) -> None:
        job.min_step = self.step
        if self._open[job].multi_turn:
            self._playing_since[job] = None
        else:
            self._retried.add(job)

    def close(self, job: ActiveTask) -> None:
        self._stop_playing(job)
        self._open.pop(job, None)

    def is_flat(self, episodes: Sequence[ScoredEpisode]) -> bool:
        """True if no turn of the group would be pushed either way."""
        return not any(map(any, self._advantages(episodes)))

    def enqueue(self, group: QueuedGroup) -> None:
        self._stop_playing(group.job)
        self._queue[group] = max(group.steps) if self._open[group.job].multi_turn else group.step

    def remove_stale(self) -> list[QueuedGroup]:
        return self._remove([group for group, step in self._queue.items() if self._is_stale(group.job, step)])

    def remove_touched_by(self, nodes: set[PeerId]) -> list[QueuedGroup]:
        return self._remove([group for group in self._queue if group.nodes & nodes])

    def take(self, now: float) -> list[QueuedGroup] | None:
        """The oldest groups, if a batch is ready. If none is, there may be room afterwards."""
        self._keep_time(now)
        fresh = [group for group, step in self._queue.items() if not self._is_stale(group.job, step)]
        if len(fresh) < self._config.groups_per_step:
            self._make_way()
            return None
        # A task that went stale once would again after this step: long thoughts must not be starved out.
        if urgent := {job for job in self._retried if self._is_stale(job, job.min_step - 1)}:
            self._held_since = now if self._held_since is None else self._held_since
            if now - self._held_since < PATIENCE_S:
                return None
            self._retried -= urgent
        self._held_since = None
        fresh.sort(key=lambda group: (group.step, group.job.arrival))
        return self._remove(fresh[: self._config.groups_per_step])

    def episodes(self, batch: list[QueuedGroup]) -> list[TrainedEpisode]:
        episodes = []
        for group in batch:
            for episode, advantages in zip(group.episodes, self._advantages(group.record.episodes), strict=True):
                turns = [
                    TrainedTurn(start, turn.logprobs, advantage)
                    for start, turn, advantage in zip(episode.starts, episode.turns, advantages, strict=True)
                    if not self._is_stale(group.job, turn.step)
                ]
                episodes.append(TrainedEpisode(episode.tokens, turns, group.job.temperature))
        return episodes

    def lag(self, batch: list[QueuedGroup]) -> int:
        """Of the oldest turn that is trained on."""
        return self.step - min(step for group in batch for step in group.steps if not self._is_stale(group.job, step))

    def masked_by_turn(self, batch: list[QueuedGroup]) -> dict[int, int]:
        """The tokens that are too stale to train on, by their turn's number in its episode, from 1."""
        masked = Counter[int]()
        for group in batch:
            for episode in group.episodes:
                for number, turn in enumerate(episode.turns, 1):
                    if self._is_stale(group.job, turn.step):
                        masked[number] += len(turn.tokens)
        return dict(sorted(masked.items()))

    def finish_step(self, batch: list[QueuedGroup]) -> None:
        self.step += 1
        for group in batch:
            self.close(group.job)

    def _advantages(self, episodes: Sequence[ScoredEpisode]) -> list[list[float]]:
        return turn_advantages(
            [episode.reward for episode in episodes],
            [episode.turn_rewards or [None] * len(episode.turns) for episode in episodes],
            self._config.turn_credit,
            self._config.scale_advantages,
        )

    def _places_taken(self) -> int:
        return max(len(self._open) - len(self._slow) - self._at_risk(), 0)

    def _keep_time(self, now: float) -> None:
        self._now = now
        for job, since in self._playing_since.items():
            if since is None and job.leased:
                self._playing_since[job] = now

    def _make_way(self) -> None:
        """The trainer is waiting, so slow tasks go on without holding a place."""
        started_before = self._now - max(SLOW_S, 2 * statistics.median(self._usual_seconds or [0]))
        for job, since in self._playing_since.items():
            if len(self._slow) >= MAX_SLOW_STEPS * self._config.groups_per_step:
                return
            if since is not None and since < started_before:
                self._slow.add(job)

    def _stop_playing(self, job: ActiveTask) -> None:
        self._retried.discard(job)
        self._slow.discard(job)
        if (since := self._playing_since.pop(job, None)) is not None:
            self._usual_seconds.append(self._now - since)

    def _is_stale(self, job: ActiveTask, sampled_at_step: int) -> bool:
        return self.step - sampled_at_step > self._open[job].max_lag

    def _remove(self, groups: list[QueuedGroup]) -> list[QueuedGroup]:
        for group in groups:
            del self._queue[group]
        return groups
