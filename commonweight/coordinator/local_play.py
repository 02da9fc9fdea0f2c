"""Plays tasks on an engine of this machine, with no swarm and nothing to verify. `check` and `eval` use it.

Episodes take the same path as in a run, so every kind of environment works here too.
"""

import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.episodes import Player, VerifiedTurn
from commonweight.coordinator.scheduler import WantedTurn
from commonweight.errors import CommonweightError, RewardError, UsageError
from commonweight.model.config import PolicyFiles, longest_turn
from commonweight.rollout.client import EngineClient, engine_worker
from commonweight.rollout.interface import EngineInfo, EngineSettings, TurnRequest
from commonweight.runtime.tasks import in_background, run_together
from commonweight.runtime.terminal import Progress

T = TypeVar("T")
R = TypeVar("R")

_TASKS_IN_PLAY = 256

log = logging.getLogger(__name__)


@asynccontextmanager
async def local_player(config: RunConfig, policy: PolicyFiles) -> AsyncIterator[Player]:
    """The engine runs where the trainer would."""
    settings = EngineSettings(config.verification.precision, config.train.device, config.train.threads)
    async with engine_worker("transformers", settings) as engine:
        batching = EngineClient(engine, await engine.call_on(policy, "describe", returns=EngineInfo))

        async def request(wanted: WantedTurn, prompt: list[int]) -> VerifiedTurn:
            seed = hashlib.sha256(f"{config.seed} {wanted.job.name} {wanted.member} {wanted.index}".encode()).digest()
            asked = TurnRequest(list(prompt), seed, wanted.job.temperature, wanted.max_tokens, wanted.stop)
            [turn] = await batching.sample(policy, [asked])
            return VerifiedTurn(turn.tokens, turn.logprobs, lease="", index=0, node="", step=0)

        async with in_background(batching.run()):
            yield Player(request, longest_turn(policy.config))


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
