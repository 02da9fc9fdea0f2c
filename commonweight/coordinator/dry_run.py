"""Rehearses a run on this machine: the warm-up, a calibration, a few groups and one step. Nothing is kept.

Plays tasks on an engine of this machine, with no swarm and nothing to verify. `check` and `eval` use it.

Episodes take the same path as in a run, so every kind of environment works here too.
"""

import asyncio
import hashlib
import logging
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from msgspec import Struct

from commonweight.coordinator.buffer import QueuedGroup, RolloutBuffer
from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.episodes import GroupRunner, VerifiedTurn
from commonweight.coordinator.preparation import Data, Parts, start_parts
from commonweight.coordinator.scheduler import ActiveTask, WantedTurn
from commonweight.coordinator.terms import sample_requests
from commonweight.environments.curriculum import Deck
from commonweight.errors import CommonweightError, RewardError, UsageError
from commonweight.ledger.records import Group
from commonweight.model.config import PolicyFiles, longest_turn
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.client import EngineClient
from commonweight.rollout.interface import EngineSettings, TurnRequest
from commonweight.runtime.tasks import in_background, run_together
from commonweight.runtime.terminal import Progress
from commonweight.weights.patches import make_patch

T = TypeVar("T")
R = TypeVar("R")

_TASKS_IN_PLAY = 256


log = logging.getLogger(__name__)


class TrialStep(Struct, frozen=True):
    groups: int
    seconds: float
    patch_bytes: int


@dataclass(frozen=True)
class DryRun:
    config: RunConfig
    parts: Parts
    policy: PolicyFiles
    thresholds: Thresholds
    scratch: Path

    async def sample(self, player: GroupRunner, count: int) -> list[tuple[Deck, QueuedGroup]]:
        """The run's first groups, with one from each environment before the mix begins."""
        curriculum, sampling = self.parts.curriculum, self.config.sampling
        numbers, mix = {deck: deck.numbers() for deck in curriculum.decks}, curriculum.mix()
        decks = [*curriculum.decks, *(next(mix) for _ in range(count - len(curriculum.decks)))]
        batcher = self._batcher()

        async def play(draw: tuple[Deck, int]) -> tuple[Deck, QueuedGroup]:
            deck, number = draw
            task, job = deck.task(number), ActiveTask(f"check/{deck.name}/{number}", sampling.temperature)
            episodes, scored = await player.play(task, job, sampling.group_size)
            record = Group(job.name, task.place, task.budget, scored, "flat" if batcher.is_flat(scored) else "queued")
            return deck, QueuedGroup("", record, job, episodes)

        return await play_all("Sampling", [(deck, next(numbers[deck])) for deck in decks], play)

    async def pass_rates(self, player: GroupRunner, deck: Deck) -> dict[int, float]:
        """For each training row that fits, by its index: a group's mean accuracy under the largest budget."""
        environment, sampling = deck.environment, self.config.sampling

        async def play(index: int) -> tuple[int, float]:
            task = environment.make_task(
                environment.training_rows[index], environment.budget.budgets[-1], self.parts.chat
            )
            job = ActiveTask(f"filter/{deck.name}/{index}", sampling.temperature)
            _, scored = await player.play(task, job, sampling.group_size)
            return index, fmean(episode.accuracy for episode in scored)

        rows = [index for index in range(len(environment.training_rows)) if index not in deck.too_long]
        return dict(await play_all("Measuring pass rates", rows, play))

    async def step(self, groups: list[QueuedGroup]) -> TrialStep:
        batcher, batch, trainer = self._batcher(), groups[: self.config.train.groups_per_step], self.parts.trainer
        for group in batch:
            batcher.admit(group.job)
        if self.config.train.kl_weight:
            await trainer.set_reference(self.policy)
        report = await trainer.step(batcher.episodes(batch))
        stepped = await trainer.write_policy(self.scratch / "after")
        patch, patch_bytes = self.scratch / "patch", 0
        for old, new in zip(self.policy.shards, stepped.shards, strict=True):
            await asyncio.to_thread(make_patch, old, new, patch)
            patch_bytes += patch.stat().st_size
        return TrialStep(len(batch), report.seconds, patch_bytes)

    def _batcher(self) -> RolloutBuffer:
        return RolloutBuffer(self.config.train, 0, self.config.steps)


@asynccontextmanager
async def dry_run(config: RunConfig, data: Data, warm_up: bool) -> AsyncIterator[DryRun]:
    async with start_parts(config, data, config.model) as parts:
        if warm_up and config.warmup:
            await parts.trainer.warm_up(parts.warm_up, config.warmup.learning_rate)
        with tempfile.TemporaryDirectory(prefix="commonweight-") as scratch:
            policy = await parts.trainer.write_policy(Path(scratch, "before"))
            requests = sample_requests(parts.curriculum, config, longest_turn(policy.config), step=0)
            precision = config.verification.precision
            thresholds = await parts.replayers[0].calibrate(policy, requests, precision)
            for replayer in parts.replayers:
                await replayer.stop()  # the engine takes its place in memory
            yield DryRun(config, parts, policy, thresholds, Path(scratch))


@asynccontextmanager
async def local_player(config: RunConfig, policy: PolicyFiles) -> AsyncIterator[GroupRunner]:
    """The engine runs where the trainer would."""
    settings = EngineSettings(config.verification.precision, config.train.device, config.train.threads)
    async with EngineClient("transformers", settings) as engine:
        await engine.preload(policy)

        async def request(wanted: WantedTurn, prompt: list[int]) -> VerifiedTurn:
            seed = hashlib.sha256(f"{config.seed} {wanted.job.name} {wanted.member} {wanted.index}".encode()).digest()
            asked = TurnRequest(list(prompt), seed, wanted.job.temperature, wanted.max_tokens, wanted.stop)
            [turn] = await engine.sample(policy, [asked])
            return VerifiedTurn(turn.tokens, turn.logprobs, lease="", index=0, node="", step=0)

        async with in_background(engine.run()):
            yield GroupRunner(request, longest_turn(policy.config))


async def play_all(job: str, tasks: Sequence[T], play: Callable[[T], Awaitable[R]]) -> list[R]:
    """In the order of `tasks`. Those that fail are left out with a warning, unless none succeeds."""
    results: dict[int, R] = {}
    failures: list[CommonweightError] = []
    remaining, progress = enumerate(tasks), Progress(job, len(tasks))

    async def play_remaining() -> None:
        for index, task in remaining:
            try:
                results[index] = await play(task)
            except (RewardError, UsageError) as error:
                failures.append(error)
            progress.advance()
            if not results and len(failures) >= _TASKS_IN_PLAY:  # the rest would fare no better
                return

    await run_together(*(play_remaining() for _ in range(_TASKS_IN_PLAY)))
    if failures and not results:
        raise type(failures[0])(f"No task could be scored. {failures[0]}")
    if failures:
        log.warning("%d of %d tasks failed, and are left out. %s", len(failures), len(tasks), failures[0])
    return [results[index] for index in sorted(results)]
