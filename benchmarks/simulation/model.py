"""A model that costs nothing: a turn's seed decides its tokens, whatever the weights."""

import asyncio
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from commonweight.environments.config import BudgetConfig, EnvironmentConfig
from commonweight.environments.interface import Sampler, Score
from commonweight.environments.rows import Problem, Row
from commonweight.model.config import PolicyFiles
from commonweight.protocol.messages import TurnResult
from commonweight.protocol.precision import Precision
from commonweight.protocol.thresholds import Thresholds
from commonweight.protocol.tokens import fingerprint, pack_tokens
from commonweight.rollout.interface import TurnRequest
from commonweight.trainer.interface import StepReport, TrainedEpisode
from commonweight.verification.client import Replay
from commonweight.verification.tolerances import THRESHOLDS

MAX_TOKENS = 256

_STOP, _FORGED = 0, 999
_LOGPROB = -1.0
_CONFIG = json.dumps({"model_type": "llama", "vocab_size": 1000, "max_position_embeddings": 4096})
_FINGERPRINT = fingerprint([_LOGPROB])


def sample(seed: bytes, forge: bool) -> TurnResult:
    tokens = _true_tokens(seed)
    if forge:
        tokens[:-1] = [_FORGED] * (len(tokens) - 1)
    return TurnResult(pack_tokens(tokens), _FINGERPRINT * len(tokens))


def _true_tokens(seed: bytes) -> list[int]:
    return [1 + seed[0]] * (MAX_TOKENS // 4 + seed[1] * 3 * MAX_TOKENS // 1024) + [_STOP]


class Trainer:
    """Stands in for the trainer's process, and counts the forged episodes that reach it."""

    def __init__(self, step_s: float) -> None:
        self._step_s = step_s
        self._weights = np.zeros(8, np.float16)
        self.forged = 0

    async def write_policy(self, folder: Path) -> PolicyFiles:
        save_file({"weights": self._weights}, folder / "shard")
        return PolicyFiles(_CONFIG, [folder / "shard"])

    async def save(self, folder: Path) -> None:
        pass

    def interrupt(self) -> None:
        pass

    async def step(self, episodes: list[TrainedEpisode]) -> StepReport:
        self.forged += sum(episode.tokens[-2] == _FORGED for episode in episodes)
        await asyncio.sleep(self._step_s)
        self._weights += 1
        return StepReport(0, 0, 0, 0, 0, sum(len(episode.tokens) for episode in episodes), self._step_s)


class Verifier:
    """Stands in for a verifier's process."""

    def __init__(self, tokens_per_second: float) -> None:
        self._tokens_per_second = tokens_per_second

    async def forget_policy(self) -> None:
        pass

    async def checksum(self, _: PolicyFiles) -> bytes:
        return b"sound"

    async def calibrate(self, _: PolicyFiles, requests: list[TurnRequest], precision: Precision) -> Thresholds:
        return THRESHOLDS[precision]

    async def replay(
        self, _: PolicyFiles, requests: list[TurnRequest], given: list[list[int]], cached: bool
    ) -> list[Replay]:
        await asyncio.sleep(sum(map(len, given)) / self._tokens_per_second)
        replays = []
        for request, tokens in zip(requests, given, strict=True):
            margin, logprobs = 0.0 if tokens == _true_tokens(request.seed) else 9.0, [_LOGPROB] * len(tokens)
            replays.append(Replay([margin] * len(tokens), logprobs, logprobs))
        return replays


class Environment:
    """And its one task, whose reward is its first token."""

    config = EnvironmentConfig(kind="math", data="none")
    budget = BudgetConfig(mode="off")
    training_rows = [Row({}, "nowhere")] * 100_000
    held_out_rows = ()

    def problem(self, row: Row) -> Problem:
        return Problem([], None, row)

    def make_task(self, *_: object) -> "_Task":
        return _Task()


class _Task:
    place, budget, prompt = "nowhere", None, [1] * 64

    async def play(self, sample: Sampler) -> Score:
        tokens = await sample(self.prompt, MAX_TOKENS, [_STOP])
        return Score(tokens[0] / 256, tokens[0] / 256, len(tokens), False)
