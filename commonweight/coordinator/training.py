"""Drives the trainer's process: the warm-up or a resume, steps, and checkpoints.

A step is in the ledger before its policy is announced, and before any checkpoint of it exists.
"""

import asyncio
import logging
import shutil
from dataclasses import dataclass
from statistics import fmean

import msgspec

from commonweight.coordinator.batcher import Batcher, QueuedGroup
from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.folder import RunFolder
from commonweight.coordinator.policies import Policies
from commonweight.errors import CommonweightError, WorkerError
from commonweight.ledger.records import Rewind, Step
from commonweight.ledger.writer import Ledger
from commonweight.runtime.files import move_durably
from commonweight.runtime.workers import Worker
from commonweight.trainer.interface import StepReport, Trace
from commonweight.weights.store import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    config: RunConfig
    trainer: Worker
    folder: RunFolder
    ledger: Ledger
    policies: Policies

    async def warm_up(self, batches: list[list[Trace]]) -> None:
        assert self.config.warmup
        await self.trainer.call("warm_up", batches, self.config.warmup.learning_rate)

    async def restore(self, step: int) -> None:
        log.info("Resuming from the checkpoint of step %d", step)
        await self.trainer.call("restore", self.folder.checkpoint(step))

    async def publish_start(self, checkpoint: int | None) -> Policy:
        """Publish the weights that this launch starts from. Steps that came after its checkpoint are superseded."""
        earlier = None if checkpoint is None else self.ledger.policy_at(checkpoint)
        if checkpoint is not None and earlier is None:
            raise CommonweightError(
                f"The ledger has no step {checkpoint}; move {self.folder.checkpoint(checkpoint)} away to resume."
            )
        step, newest = checkpoint or 0, self.policies.newest
        policy = await self.policies.prepare(self.trainer, step, earlier.message.trained_from if earlier else None)
        if policy is not newest:
            if newest and newest.message.step > step:
                log.warning(
                    "Steps %d to %d have no checkpoint, and will be taken again.", step + 1, newest.message.step
                )
            self.ledger.add_starting_policy(policy, Rewind(step if earlier else -1) if newest else None)
        self.policies.announce(policy)
        if self.config.train.kl_weight:
            first = self.ledger.policy_at(0)
            assert first
            await self.trainer.call("set_reference", self.policies.files(first))
        return policy

    async def step(self, batcher: Batcher, batch: list[QueuedGroup]) -> None:
        assert self.policies.latest
        step = batcher.step + 1
        try:
            report = await self.trainer.call("step", batcher.episodes(batch), returns=StepReport)
        except CommonweightError as error:
            if not isinstance(
                error, WorkerError
            ):  # the trainer declined the step, and still has the last one's weights
                await self.save_checkpoint(batcher.step)
            raise
        policy = await self.policies.prepare(self.trainer, step, self.policies.latest.id)
        episodes = [episode for group in batch for episode in group.record.episodes]
        metrics = msgspec.structs.asdict(report) | {
            "reward": fmean(episode.reward for episode in episodes),
            "accuracy": fmean(episode.accuracy for episode in episodes),
            "thinking_tokens": fmean(episode.thinking_tokens for episode in episodes),
            "cut_off_share": fmean(episode.cut_off for episode in episodes),
            "lag": max(batcher.step - group.step for group in batch),
        }
        record = Step(step, policy.id, [group.id for group in batch], metrics)
        self.ledger.add_step(policy, record, [group.record for group in batch])
        self.policies.announce(policy)
        batcher.finish_step(batch)
        log.info(
            "Step %(step)d/%(steps)d: reward %(reward).3f, accuracy %(accuracy).2f, "
            "thinking %(thinking_tokens).1f tokens, lag %(lag)d, %(tokens)d tokens in %(seconds).1f s",
            metrics | {"step": step, "steps": self.config.steps},
        )
        if metrics["cut_off_share"] == 1:
            log.warning("Every episode of this step was cut off; consider raising sampling.max_tokens.")

    async def save_checkpoint(self, step: int) -> None:
        if step in self.folder.checkpoint_steps():
            return
        unfinished = self.folder.unfinished_checkpoint
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        await self.trainer.call("save", unfinished)
        await asyncio.to_thread(move_durably, unfinished, self.folder.checkpoint(step))
        await asyncio.to_thread(self.folder.prune_checkpoints)
        log.info("Saved the checkpoint of step %d", step)
