"""The verifier's process: replays turns in one teacher-forced pass, for their margins and log-probabilities.

Axes: N scored tokens, R distinct positions that predict them, V vocabulary, K noise values.
"""

import hashlib

import torch
from torch import Tensor
from transformers import PreTrainedModel

from commonweight.model.config import PolicyFiles
from commonweight.model.devices import compute_precision, dtype_of, pick_device
from commonweight.model.loading import PolicyModel
from commonweight.model.scoring import Batch, ScoredSequence, Scorer
from commonweight.protocol.precision import Precision
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.interface import SampledTurn, TurnRequest
from commonweight.rollout.sampling import gumbel_noise, margins
from commonweight.runtime.workers import raise_if_interrupted
from commonweight.verification.calibration import calibrate, probe
from commonweight.verification.client import Replay

_CPU_BATCH_TOKENS = 512  # enough to keep its products efficient, and few enough to stay in its caches
_ACCELERATOR_BATCH_TOKENS = 4096

_CHECKSUM_ROWS = 1024  # at a time; each is widened to 64 bits, so that changed signs can't wrap around to nothing
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Replayer:
    """Holds one policy at a time, in `precision`, or in float32 on a device where that is faster."""

    def __init__(self, precision: Precision, device: str, threads: int | None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._device = pick_device(device)
        self._policy = PolicyModel(self._device, dtype_of(compute_precision(self._device, precision)))
        self._batch_tokens = _CPU_BATCH_TOKENS if self._device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        self._scorer: Scorer | None = None
        self._files: PolicyFiles | None = None

    def load(self, policy: PolicyFiles) -> None:
        self._scorer = None  # it holds the old model, and two may not fit
        self._policy.load(policy)
        self._files = policy

    def checksum(self) -> bytes:
        """Return a checksum of the weights as they are in memory."""
        return checksum(self._policy.model)

    def calibrate(self, requests: list[TurnRequest], precision: Precision) -> Thresholds:
        """Return thresholds for nodes that compute in `precision`. Raises `UsageError` if the model overflows in it."""
        return calibrate(self._model_in("float32"), self._model_in(precision), requests, precision)

    def probe(self, requests: list[TurnRequest]) -> list[SampledTurn]:
        """Sample the first tokens of each turn in float32, for nodes to test their engines against."""
        return probe(self._model_in("float32"), requests)

    @torch.no_grad()
    def replay(self, requests: list[TurnRequest], tokens: list[list[int]]) -> list[Replay]:
        """Return a replay for each request, in order. Each turn must have tokens, all inside the vocabulary."""
        scorer = self._scorer = self._scorer or Scorer(self._policy.model)
        sequences = [
            ScoredSequence.of_turn(request.prompt, turn, request.temperature)
            for request, turn in zip(requests, tokens, strict=True)
        ]
        replays: dict[int, Replay] = {}
        batches = scorer.batches(sequences, self._batch_tokens)
        while batches:
            raise_if_interrupted()
            batch = batches.pop()
            values_3N = _replay_batch(scorer, batch, [requests[index].seed for index in batch.indices])
            if len(batch.sequences) > 1 and values_3N.isnan().any():
                # A NaN spreads even through masked attention, and one turn must not spoil its neighbours.
                batches += batch.unbatched()
                continue
            lengths = [len(tokens[index]) for index in batch.indices]
            for index, turn_3N in zip(batch.indices, values_3N.split(lengths, dim=1), strict=True):
                replays[index] = Replay(*turn_3N.tolist())
        return [replays[index] for index in range(len(requests))]

    def _model_in(self, precision: Precision) -> PreTrainedModel:
        """Return the loaded model if it is in `precision`, and otherwise a temporary copy that is."""
        if self._policy.model.dtype == dtype_of(precision):
            return self._policy.model
        assert self._files, "a policy is loaded"
        copy = PolicyModel(self._device, dtype_of(precision))
        copy.load(self._files)
        return copy.model


def _replay_batch(scorer: Scorer, batch: Batch, seeds: list[bytes]) -> Tensor:
    """Return the three fields of `Replay` for all the batch's tokens, [3, N]."""
    states = scorer.hidden_states(batch)
    noise_NK = torch.cat(
        [
            gumbel_noise(seed, 0, len(sequence.scored), scorer.vocab_size)
            for seed, sequence in zip(seeds, batch.sequences, strict=True)
        ]
    )
    values_3N = torch.empty(3, len(noise_NK))
    for chunk in scorer.logit_chunks(states):
        indices_N = chunk.indices_N.cpu()
        margins_N = margins(chunk.logits_RV[chunk.rows_N], batch.temperature, noise_NK[indices_N], chunk.tokens_N)
        raw_N = chunk.gather(chunk.logprobs_RV())
        logprobs_N = raw_N if batch.temperature == 1 else chunk.gather(chunk.logprobs_RV(batch.temperature))
        values_3N[:, indices_N] = torch.stack([margins_N, logprobs_N, raw_N]).cpu()
    return values_3N


def checksum(model: torch.nn.Module) -> bytes:
    """Return a checksum of a model's weights, for less than a forward pass costs.

    Each row's bits are summed on its device. That finds accidents, such as any one changed value, but not forgery.
    """
    digest = hashlib.sha256()
    for weights in model.state_dict().values():
        words = torch.atleast_1d(weights).view(_INTEGER_OF_SIZE[weights.element_size()])
        for rows in words.split(_CHECKSUM_ROWS):
            digest.update(rows.sum(dim=-1, dtype=torch.int64).cpu().numpy().tobytes())
    return digest.digest()
