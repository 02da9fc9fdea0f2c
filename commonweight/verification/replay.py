"""The verifier process: one prefill for each turn, which shows how far its tokens were from the sampling rule's."""

import torch
from torch import Tensor

from commonweight.protocol.precision import Precision
from commonweight.rollout.devices import compute_precision, dtype_of, pick_device
from commonweight.rollout.interface import PolicyFiles, TurnRequest
from commonweight.rollout.models import PolicyModel
from commonweight.rollout.sampling import gumbel_noise, margins
from commonweight.rollout.scoring import Batch, Passage, Scorer
from commonweight.runtime.workers import raise_if_interrupted
from commonweight.verification.interface import Replay

# Attention within a batch costs the square of its size, which only an accelerator can spare.
_CPU_BATCH_TOKENS = 384
_ACCELERATOR_BATCH_TOKENS = 4096


class Replayer:
    """Computes in `precision`, or in float32 on a device where that is faster."""

    def __init__(self, precision: Precision, device: str, threads: int | None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._device = pick_device(device)
        self._policy = PolicyModel(self._device, dtype_of(compute_precision(self._device, precision)))
        self._batch_tokens = _CPU_BATCH_TOKENS if self._device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        self._scorer: Scorer | None = None

    def load(self, policy: PolicyFiles) -> None:
        self._scorer = None  # it holds the old model, and two may not fit
        self._policy.load(policy)

    @torch.no_grad()
    def replay(self, requests: list[TurnRequest], tokens: list[list[int]]) -> list[Replay]:
        """One replay for each request, in order. Each turn's `tokens` are in range, and there is at least one."""
        scorer = self._scorer = self._scorer or Scorer(self._policy.model)
        passages = [
            Passage.of_turn(request.prompt, turn, request.temperature)
            for request, turn in zip(requests, tokens, strict=True)
        ]
        replays: dict[int, Replay] = {}
        batches = scorer.batches(passages, self._batch_tokens)
        while batches:
            raise_if_interrupted()
            batch = batches.pop()
            found_3N = _measure(scorer, batch, [requests[index].seed for index in batch.indices])
            if len(batch.passages) > 1 and found_3N.isnan().any():
                # A NaN spreads even through masked attention, and one turn must not spoil its neighbours.
                batches += batch.singly()
                continue
            lengths = [len(tokens[index]) for index in batch.indices]
            for index, turn_3N in zip(batch.indices, found_3N.split(lengths, dim=1), strict=True):
                replays[index] = Replay(*turn_3N.tolist())
        return [replays[index] for index in range(len(requests))]


def _measure(scorer: Scorer, batch: Batch, seeds: list[bytes]) -> Tensor:
    """The three fields of `Replay`, for all the batch's tokens."""
    states = scorer.states(batch)
    noise_NK = torch.cat(
        [
            gumbel_noise(seed, 0, len(passage.scored), scorer.vocab_size)
            for seed, passage in zip(seeds, batch.passages, strict=True)
        ]
    )
    found_3N = torch.empty(3, len(noise_NK))
    for chunk in scorer.chunks(states):
        places_N = chunk.places_N.cpu()
        margins_N = margins(chunk.logits_RV[chunk.rows_N], batch.temperature, noise_NK[places_N], chunk.tokens_N)
        raw_N = chunk.pick(chunk.logprobs_RV())
        logprobs_N = raw_N if batch.temperature == 1 else chunk.pick(chunk.logprobs_RV(batch.temperature))
        found_3N[:, places_N] = torch.stack([margins_N, logprobs_N, raw_N]).cpu()
    return found_3N
