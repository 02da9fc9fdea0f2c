"""Our engine, trainer and verifier, as a run calls them, and the limit that the machine sets for all."""

import random
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.speeds.work import LEARNING_RATE, QUESTIONS, Episode, Setup, Timing, timed
from commonweight.model.config import PolicyFiles
from commonweight.model.linear import linear
from commonweight.model.loading import load_pretrained, weight_bytes, write_policy
from commonweight.model.shards import build_skeleton
from commonweight.rollout.interface import EngineSettings, TurnRequest
from commonweight.rollout.transformers_engine import TransformersEngine
from commonweight.trainer import trainer
from commonweight.trainer.config import TrainConfig
from commonweight.trainer.interface import TrainedEpisode, TrainedTurn
from commonweight.verification.replay import Replayer

_GPU_MICRO_BATCH_TOKENS = 8192


class Bench:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self._setup = setup
        self._folder = tempfile.TemporaryDirectory()

    def policy(self) -> PolicyFiles:
        return write_policy(load_pretrained(self._setup.model, torch.device("cpu")), Path(self._folder.name))

    def prompts(self) -> list[list[int]]:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        tokenizer = AutoTokenizer.from_pretrained(self._setup.model)
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def bytes_per_weight(self, policy: PolicyFiles) -> float:
        """Of a verifier in the GPU's arithmetic, after a replay. A weight that is tied counts once."""
        replayer = Replayer("split", self._setup.device, None)
        replayer.load(policy)
        replayer.replay([TurnRequest([1, 2], bytes(32), 1.0, 2, [])], [[3, 4]])
        return weight_bytes(replayer._policy.model) / build_skeleton(policy.config).num_parameters()

    def flops_limit(self) -> float:
        """Of large square products, by the faster of PyTorch's choice and ours."""
        device = self._setup.device
        size, dtype = (8192, torch.bfloat16) if device.startswith("cuda") else (2048, torch.float32)
        matrix = torch.randn(size, size, dtype=dtype, device=device)
        ways = [lambda: matrix @ matrix.T, lambda: linear(matrix, matrix)]
        return 2 * size**3 / min(timed(device, way)[0] for way in ways * 8)


class Engine:
    def __init__(self, setup: Setup, policy: PolicyFiles) -> None:
        self._device, self._policy = setup.device, policy
        self._engine = TransformersEngine(EngineSettings("bfloat16", setup.device, setup.threads))
        self._seeds = random.Random(0)

    def generate(self, episodes: list[Episode]) -> Timing:
        """Turns as long as those of `episodes`."""
        self._engine.load(self._policy)  # so that no prompt is remembered from the last round
        requests = [TurnRequest(each.prompt, self._seeds.randbytes(32), 1.0, len(each.tokens), []) for each in episodes]
        seconds, turns = timed(self._device, lambda: self._engine.generate(requests))
        return Timing(seconds, sum(len(turn.tokens) for turn in turns), _forward_flops(self._policy, episodes))


class Verifier:
    """It computes as in a run, and reads every token of each call."""

    def __init__(self, setup: Setup, policy: PolicyFiles) -> None:
        self._device, self._policy = setup.device, policy
        self._replayer = Replayer("auto", setup.device, setup.threads)
        self._replayer.load(policy)

    def replay(self, episodes: list[Episode]) -> tuple[Timing, list[list[float]]]:
        requests = [TurnRequest(each.prompt, bytes(32), 1.0, len(each.tokens), []) for each in episodes]
        turns = [each.tokens for each in episodes]
        seconds, replays = timed(self._device, lambda: self._replayer.replay(requests, turns))
        timing = Timing(seconds, sum(map(len, turns)), _forward_flops(self._policy, episodes))
        return timing, [replay.logprobs for replay in replays]


class Trainer:
    def __init__(self, setup: Setup, policy: PolicyFiles) -> None:
        self._device, self._policy = setup.device, policy
        sizes = {"micro_batch_tokens": _GPU_MICRO_BATCH_TOKENS} if setup.device.startswith("cuda") else {}
        config = TrainConfig(learning_rate=LEARNING_RATE, device=setup.device, threads=setup.threads, **sizes)
        self._trainer = trainer.Trainer(setup.model, config, 0)

    def step(self, episodes: list[Episode], logprobs: list[list[float]]) -> Timing:
        trained = [
            TrainedEpisode(each.prompt + each.tokens, [TrainedTurn(len(each.prompt), own, each.advantage)], 1.0)
            for each, own in zip(episodes, logprobs, strict=True)
        ]
        seconds, report = timed(self._device, lambda: self._trainer.step(trained))
        return Timing(seconds, report.tokens, 3 * _forward_flops(self._policy, episodes))


def _forward_flops(policy: PolicyFiles, episodes: list[Episode]) -> float:
    model = build_skeleton(policy.config)
    head = model.get_output_embeddings().weight.numel()
    body = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear)) - head
    prefixes = {tuple(each.prompt[: end + 1]) for each in episodes for end in range(len(each.prompt))}
    positions = [len(prefix) - 1 for prefix in prefixes]
    positions += [len(each.prompt) + offset for each in episodes for offset in range(len(each.tokens) - 1)]
    attention = 2 * model.config.num_hidden_layers * model.config.hidden_size * sum(positions)
    return 2 * (body * len(positions) + head * sum(len(each.tokens) for each in episodes) + attention)
