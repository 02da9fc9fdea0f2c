"""Reads, loads and checks everything that a config names. A run and a dry run both begin here."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from commonweight.coordinator.config import RunConfig
from commonweight.environments.chat import Chat
from commonweight.environments.curriculum import Curriculum
from commonweight.environments.interface import TaskSource
from commonweight.environments.kinds import open_environment
from commonweight.environments.traces import Traces
from commonweight.rollout.policy_worker import PolicyWorker
from commonweight.runtime.tasks import run_together
from commonweight.runtime.workers import Worker
from commonweight.trainer.interface import Trace

_TRAINER = "commonweight.trainer.trainer:Trainer"
_REPLAYER = "commonweight.verification.replay:Replayer"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    environments: list[TaskSource]
    traces: Traces | None


@dataclass(frozen=True)
class Parts:
    chat: Chat
    curriculum: Curriculum
    warm_up: list[list[Trace]]
    trainer: Worker
    replayer: PolicyWorker


def read_data(config: RunConfig) -> Data:
    environments = [open_environment(each, config.budget, config.sampling.max_tokens) for each in config.environment]
    return Data(environments, Traces(config.warmup.data, environments[0]) if config.warmup else None)


@asynccontextmanager
async def start_parts(config: RunConfig, data: Data, tokenizer: str | Path) -> AsyncIterator[Parts]:
    async with AsyncExitStack() as stack:
        for environment in data.environments:
            await stack.enter_async_context(environment)
        log.info("Loading %s", config.model)
        chat = Chat.load(tokenizer)
        curriculum = Curriculum(data.environments, chat, config.seed)
        curriculum.task(0)  # a chat template that refuses the data does so now
        warm_up = _warm_up_batches(config, data.traces, chat)

        trainer = Worker("trainer", _TRAINER, config.model, config.train, config.seed)
        replayer = PolicyWorker(
            "verifier", _REPLAYER, "float32", config.verification.device, config.verification.threads
        )
        for worker in (trainer, replayer):
            stack.push_async_callback(worker.stop)
        await run_together(trainer.start(), replayer.start())
        yield Parts(chat, curriculum, warm_up, trainer, replayer)


def _warm_up_batches(config: RunConfig, traces: Traces | None, chat: Chat) -> list[list[Trace]]:
    if not (config.warmup and traces):
        return []
    size = config.warmup.batch_size
    return [
        [Trace(*traces.draw(step * size + index, chat, config.seed)) for index in range(size)]
        for step in range(config.warmup.steps)
    ]
