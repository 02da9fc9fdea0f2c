"""Rehearses a run on this machine: the warm-up, a calibration, a few groups and one step. Nothing is kept."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from msgspec import Struct

from commonweight.coordinator.batcher import Batcher, QueuedGroup
from commonweight.coordinator.calibrating import sample_requests
from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.episodes import Player
from commonweight.coordinator.local_play import play_all
from commonweight.coordinator.preparation import Data, Parts, start_parts
from commonweight.coordinator.scheduler import Job
from commonweight.environments.curriculum import Deck
from commonweight.ledger.records import Group
from commonweight.model.config import PolicyFiles, longest_turn
from commonweight.protocol.thresholds import Thresholds
from commonweight.trainer.interface import StepReport
from commonweight.weights.patches import make_patch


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

    async def sample(self, player: Player, count: int) -> list[tuple[Deck, QueuedGroup]]:
        """The run's first groups, with one from each environment before the mix begins."""
        curriculum, sampling = self.parts.curriculum, self.config.sampling
        numbers, mix = {deck: deck.numbers() for deck in curriculum.decks}, curriculum.mix()
        decks = [*curriculum.decks, *(next(mix) for _ in range(count - len(curriculum.decks)))]
        batcher = self._batcher()

        async def play(draw: tuple[Deck, int]) -> tuple[Deck, QueuedGroup]:
            deck, number = draw
            task, job = deck.task(number), Job(f"check/{deck.name}/{number}", sampling.temperature)
            episodes, scored = await player.play(task, job, sampling.group_size)
            record = Group(job.name, task.place, task.budget, scored, "flat" if batcher.is_flat(scored) else "queued")
            return deck, QueuedGroup("", record, job, episodes)

        return await play_all("Sampling", [(deck, next(numbers[deck])) for deck in decks], play)

    async def pass_rates(self, player: Player, deck: Deck) -> dict[int, float]:
        """For each training row that fits, by its index: a group's mean accuracy under the largest budget."""
        environment, sampling = deck.environment, self.config.sampling

        async def play(index: int) -> tuple[int, float]:
            task = environment.pose(environment.training_rows[index], environment.budget.budgets[-1], self.parts.chat)
            job = Job(f"filter/{deck.name}/{index}", sampling.temperature)
            _, scored = await player.play(task, job, sampling.group_size)
            return index, fmean(episode.accuracy for episode in scored)

        rows = [index for index in range(len(environment.training_rows)) if index not in deck.too_long]
        return dict(await play_all("Measuring pass rates", rows, play))

    async def step(self, groups: list[QueuedGroup]) -> TrialStep:
        batcher, batch, trainer = self._batcher(), groups[: self.config.train.groups_per_step], self.parts.trainer
        for group in batch:
            batcher.admit(group.job)
        if self.config.train.kl_weight:
            await trainer.call("set_reference", self.policy)
        report = await trainer.call("step", batcher.episodes(batch), returns=StepReport)
        stepped = await trainer.call("write_policy", self.scratch / "after", returns=PolicyFiles)
        patch, patch_bytes = self.scratch / "patch", 0
        for old, new in zip(self.policy.shards, stepped.shards, strict=True):
            await asyncio.to_thread(make_patch, old, new, patch)
            patch_bytes += patch.stat().st_size
        return TrialStep(len(batch), report.seconds, patch_bytes)

    def _batcher(self) -> Batcher:
        return Batcher(self.config.train, 0, self.config.steps)


@asynccontextmanager
async def dry_run(config: RunConfig, data: Data, warm_up: bool) -> AsyncIterator[DryRun]:
    async with start_parts(config, data, config.model) as parts:
        if warm_up and config.warmup:
            await parts.trainer.call("warm_up", parts.warm_up, config.warmup.learning_rate)
        with tempfile.TemporaryDirectory(prefix="commonweight-") as scratch:
            policy = await parts.trainer.call("write_policy", Path(scratch, "before"), returns=PolicyFiles)
            requests = sample_requests(parts.curriculum, config, longest_turn(policy.config), step=0)
            precision = config.verification.precision
            thresholds = await parts.replayers[0].call_on(policy, "calibrate", requests, precision, returns=Thresholds)
            for replayer in parts.replayers:
                await replayer.stop()  # the engine takes its place in memory
            yield DryRun(config, parts, policy, thresholds, Path(scratch))
