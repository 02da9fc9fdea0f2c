"""The verifier process: one prefill for each turn, which shows how far its tokens were from the sampling rule's.

Tells whether the weights in memory are still the same, for less than a forward pass costs.
"""

import hashlib

import torch
from torch import Tensor
from transformers import PreTrainedModel

from commonweight.errors import CommonweightError
from commonweight.model.config import PolicyFiles
from commonweight.model.devices import compute_precision, dtype_of, pick_device
from commonweight.model.loading import PolicyModel
from commonweight.model.scoring import Batch, ScoredSequence, Scorer
from commonweight.protocol.precision import Precision
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.interface import SampledTurn, TurnRequest
from commonweight.rollout.sampling import gumbel_noise, margins
from commonweight.runtime.workers import raise_if_interrupted
from commonweight.verification.calibration import calibrate, draw
from commonweight.verification.client import Replay
from commonweight.verification.self_test import PROBE_TOKENS

_CPU_BATCH_TOKENS = 512  # enough to keep its products efficient, and few enough to stay in its caches
_ACCELERATOR_BATCH_TOKENS = 4096


_ROWS_AT_ONCE = 1024  # each is widened to 64 bits, so that changed signs can't wrap around to nothing
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Replayer:
    """Computes in `precision`, or in float32 on a device where that is faster."""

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
        """Of the weights as they are in memory."""
        return checksum(self._policy.model)

    def calibrate(self, requests: list[TurnRequest], precision: Precision) -> Thresholds:
        """Thresholds for nodes that compute in `precision`. Raises `UsageError` if the model overflows in it."""
        return calibrate(self._model_in("float32"), self._model_in(precision), requests, precision)

    def probe(self, requests: list[TurnRequest]) -> list[SampledTurn]:
        """The first tokens of each turn in float32, for nodes to test themselves against."""
        turns = []
        for tokens, logits_TV in draw(self._model_in("float32"), requests, PROBE_TOKENS):
            if not logits_TV.isfinite().all():
                raise CommonweightError("The model's logits are not finite, even in float32: its weights are broken.")
            turns.append(SampledTurn(tokens, logits_TV.log_softmax(-1)[range(len(tokens)), tokens].tolist()))
        return turns

    @torch.no_grad()
    def replay(self, requests: list[TurnRequest], tokens: list[list[int]]) -> list[Replay]:
        """One replay for each request, in order. Each turn's `tokens` are in range, and there is at least one."""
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
            found_3N = _measure(scorer, batch, [requests[index].seed for index in batch.indices])
            if len(batch.sequences) > 1 and found_3N.isnan().any():
                # A NaN spreads even through masked attention, and one turn must not spoil its neighbours.
                batches += batch.unbatched()
                continue
            lengths = [len(tokens[index]) for index in batch.indices]
            for index, turn_3N in zip(batch.indices, found_3N.split(lengths, dim=1), strict=True):
                replays[index] = Replay(*turn_3N.tolist())
        return [replays[index] for index in range(len(requests))]

    def _model_in(self, precision: Precision) -> PreTrainedModel:
        """The policy that is loaded, or a copy of it that lasts as long as the caller holds it."""
        if self._policy.model.dtype == dtype_of(precision):
            return self._policy.model
        assert self._files, "a policy is loaded"
        copy = PolicyModel(self._device, dtype_of(precision))
        copy.load(self._files)
        return copy.model


def _measure(scorer: Scorer, batch: Batch, seeds: list[bytes]) -> Tensor:
    """The three fields of `Replay`, for all the batch's tokens."""
    states = scorer.hidden_states(batch)
    noise_NK = torch.cat(
        [
            gumbel_noise(seed, 0, len(sequence.scored), scorer.vocab_size)
            for seed, sequence in zip(seeds, batch.sequences, strict=True)
        ]
    )
    found_3N = torch.empty(3, len(noise_NK))
    for chunk in scorer.logit_chunks(states):
        indices_N = chunk.indices_N.cpu()
        margins_N = margins(chunk.logits_RV[chunk.rows_N], batch.temperature, noise_NK[indices_N], chunk.tokens_N)
        raw_N = chunk.gather(chunk.logprobs_RV())
        logprobs_N = raw_N if batch.temperature == 1 else chunk.gather(chunk.logprobs_RV(batch.temperature))
        found_3N[:, indices_N] = torch.stack([margins_N, logprobs_N, raw_N]).cpu()
    return found_3N


def checksum(model: torch.nn.Module) -> bytes:
    """Each row's bits are summed on its device. It finds accidents, such as any one changed value, and not forgery."""
    digest = hashlib.sha256()
    for weights in model.state_dict().values():
        words = torch.atleast_1d(weights).view(_INTEGER_OF_SIZE[weights.element_size()])
        for rows in words.split(_ROWS_AT_ONCE):
            digest.update(rows.sum(dim=-1, dtype=torch.int64).cpu().numpy().tobytes())
    return digest.digest()
