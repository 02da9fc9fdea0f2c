"""Rehearses a run on one machine for `check` and `eval`, with a local engine, no swarm and nothing kept.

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

_MAX_IN_FLIGHT = 256

log = logging.getLogger(__name__)


class TrialStep(Struct, frozen=True):
    groups: int
    seconds: float
    patch_bytes: int


@dataclass(frozen=True)
class DryRun:
    """A started trainer, with its first policy and the thresholds measured on that."""

    config: RunConfig
    parts: Parts
    policy: PolicyFiles
    thresholds: Thresholds
    scratch: Path

    async def sample(self, runner: GroupRunner, count: int) -> list[tuple[Deck, QueuedGroup]]:
        """Sample and score the run's first groups, with one from each environment before the mix begins."""
        curriculum, sampling = self.parts.curriculum, self.config.sampling
        numbers, mix = {deck: deck.numbers() for deck in curriculum.decks}, curriculum.mix()
        decks = [*curriculum.decks, *(next(mix) for _ in range(count - len(curriculum.decks)))]
        buffer = RolloutBuffer(self.config.train, self.config.steps)

        async def run_one(draw: tuple[Deck, int]) -> tuple[Deck, QueuedGroup]:
            deck, number = draw
            task, active = deck.task(number), ActiveTask(f"check/{deck.name}/{number}", sampling.temperature)
            episodes, scored = await runner.run(task, active, sampling.group_size)
            record = Group(active.name, task.place, task.budget, scored, "flat" if buffer.is_flat(scored) else "queued")
            return deck, QueuedGroup("", record, active, episodes)

        return await run_all("Sampling", [(deck, next(numbers[deck])) for deck in decks], run_one)

    async def pass_rates(self, runner: GroupRunner, deck: Deck) -> dict[int, float]:
        """Return a group's mean accuracy under the largest budget, by the index of each training row that fits."""
        environment, sampling = deck.environment, self.config.sampling

        async def run_one(index: int) -> tuple[int, float]:
            row, budget = environment.training_rows[index], environment.budget.budgets[-1]
            task = environment.make_task(row, budget, self.parts.chat)
            active = ActiveTask(f"filter/{deck.name}/{index}", sampling.temperature)
            _, scored = await runner.run(task, active, sampling.group_size)
            return index, fmean(episode.accuracy for episode in scored)

        rows = [index for index in range(len(environment.training_rows)) if index not in deck.too_long]
        return dict(await run_all("Measuring pass rates", rows, run_one))

    async def step(self, groups: list[QueuedGroup]) -> TrialStep:
        """Take one step on `groups`, and measure its time and its patch."""
        batch, trainer = groups[: self.config.train.groups_per_step], self.parts.trainer
        buffer = RolloutBuffer(self.config.train, self.config.steps)
        for group in batch:
            buffer.admit(group.task)
        if self.config.train.kl_weight:
            await trainer.set_reference(self.policy)
        report = await trainer.step(buffer.batch_of(batch).episodes)
        stepped = await trainer.write_policy(self.scratch / "after")
        patch, patch_bytes = self.scratch / "patch", 0
        for old, new in zip(self.policy.shards, stepped.shards, strict=True):
            await asyncio.to_thread(make_patch, old, new, patch)
            patch_bytes += patch.stat().st_size
        return TrialStep(len(batch), report.seconds, patch_bytes)


@asynccontextmanager
async def dry_run(config: RunConfig, data: Data, warm_up: bool) -> AsyncIterator[DryRun]:
    async with start_parts(config, data, config.model) as parts:
        if warm_up and config.warmup:
            await parts.trainer.warm_up(parts.warm_up, config.warmup.learning_rate)
        with tempfile.TemporaryDirectory(prefix="commonweight-") as scratch:
            policy = await parts.trainer.write_policy(Path(scratch, "before"))
            requests = sample_requests(parts.curriculum, config, longest_turn(policy.config), step=0)
            precision = config.verification.precision
            thresholds = await parts.verifiers[0].calibrate(policy, requests, precision)
            for verifier in parts.verifiers:
                await verifier.stop()  # the engine takes its place in memory
            yield DryRun(config, parts, policy, thresholds, Path(scratch))


@asynccontextmanager
async def local_group_runner(config: RunConfig, policy: PolicyFiles) -> AsyncIterator[GroupRunner]:
    """Start an engine on the trainer's device, and yield a runner whose turns it samples, unverified."""
    settings = EngineSettings(config.verification.precision, config.train.device, config.train.threads)
    async with EngineClient("transformers", settings) as engine:
        await engine.preload(policy)

        async def request(wanted: WantedTurn, prompt: list[int]) -> VerifiedTurn:
            seed = hashlib.sha256(f"{config.seed} {wanted.task.name} {wanted.member} {wanted.index}".encode()).digest()
            asked = TurnRequest(list(prompt), seed, wanted.task.temperature, wanted.max_tokens, wanted.stop)
            [turn] = await engine.sample(policy, [asked])
            return VerifiedTurn(turn.tokens, turn.logprobs, lease="", index=0, node="", step=0)

        async with in_background(engine.run()):
            yield GroupRunner(request, longest_turn(policy.config))


async def run_all(title: str, tasks: Sequence[T], run_one: Callable[[T], Awaitable[R]]) -> list[R]:
    """Run tasks side by side, and return their results in order.

    Those that fail are left out with a warning, unless none succeeds.
    """
    results: dict[int, R] = {}
    failures: list[CommonweightError] = []
    remaining, progress = enumerate(tasks), Progress(title, len(tasks))

    async def run_remaining() -> None:
        for index, task in remaining:
            try:
                results[index] = await run_one(task)
            except (RewardError, UsageError) as error:
                failures.append(error)
            progress.advance()
            if not results and len(failures) >= _MAX_IN_FLIGHT:  # the rest would fare no better
                return

    await run_together(*(run_remaining() for _ in range(_MAX_IN_FLIGHT)))
    if failures and not results:
        raise type(failures[0])(f"No task could be scored. {failures[0]}")
    if failures:
        log.warning("%d of %d tasks failed, and are left out. %s", len(failures), len(tasks), failures[0])
    return [results[index] for index in sorted(results)]
