"""The verifier's process: replays turns in one teacher-forced pass, for their margins and log-probabilities.

Axes: N scored tokens, R distinct positions that predict them, V vocabulary, K noise values.
"""

import hashlib

import torch
from torch import Tensor

from commonweight.model.config import PolicyFiles
from commonweight.model.loading import exact_policy
from commonweight.model.scoring import Batch, ScoredSequence, Scorer
from commonweight.protocol.precision import Arithmetic, Precision
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.interface import SampledTurn, TurnRequest
from commonweight.rollout.sampling import gumbel_noise_of, margins, sample
from commonweight.runtime.workers import raise_if_interrupted
from commonweight.verification.calibration import calibrate, probe
from commonweight.verification.client import Draw, Replay

_CPU_BATCH_TOKENS = 512  # enough to keep its products efficient, and few enough to stay in its caches
_ACCELERATOR_BATCH_TOKENS = 4096

_CHECKSUM_ROWS = 1024  # at a time; each is widened to 64 bits, so that changed signs can't wrap around to nothing
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Replayer:
    """Holds one policy at a time, whose logits are float32's by either `arithmetic`."""

    def __init__(self, arithmetic: Arithmetic, devices: str, threads: int | None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self._policy = exact_policy(arithmetic, devices)
        self._scorer: Scorer | None = None

    def load(self, policy: PolicyFiles) -> None:
        self._scorer = None  # it holds the old model, and two may not fit
        self._policy.load(policy)

    def checksum(self) -> bytes:
        """Return a checksum of the weights as they are in memory."""
        return checksum(self._policy.model)

    def calibrate(self, requests: list[TurnRequest], precision: Precision) -> Thresholds:
        """Return thresholds for nodes that compute in `precision`. Raises `UsageError` if the model overflows in it."""
        self._scorer = None
        return calibrate(self._policy, requests, precision)

    def probe(self, requests: list[TurnRequest]) -> list[SampledTurn]:
        """Sample the first tokens of each turn in float32, for nodes to test their engines against."""
        return probe(self._policy.model, requests)

    @torch.no_grad()
    def replay(self, requests: list[TurnRequest], tokens: list[list[int]]) -> list[Replay]:
        """Return a replay for each request, in order. Each turn must have tokens, all inside the vocabulary."""
        scorer = self._scorer = self._scorer or Scorer(self._policy.model)
        sequences = [
            ScoredSequence.of_turn(request.prompt, turn, request.temperature)
            for request, turn in zip(requests, tokens, strict=True)
        ]
        replays: dict[int, Replay] = {}
        on_cpu = self._policy.model.device.type == "cpu"
        batches = scorer.batches(sequences, _CPU_BATCH_TOKENS if on_cpu else _ACCELERATOR_BATCH_TOKENS)
        while batches:
            raise_if_interrupted()
            batch = batches.pop()
            values_5N = _replay_batch(scorer, batch, [requests[index] for index in batch.indices])
            if len(batch.sequences) > 1 and values_5N.isnan().any():
                # A NaN spreads even through masked attention, and one turn must not spoil its neighbours.
                batches += batch.unbatched()
                continue
            lengths = [len(tokens[index]) for index in batch.indices]
            for index, turn_5N in zip(batch.indices, values_5N.split(lengths, dim=1), strict=True):
                found, logprobs, raw, drawn, drawn_logprobs = turn_5N.tolist()
                draws = {at: Draw(int(drawn[at]), drawn_logprobs[at]) for at, each in enumerate(found) if each > 0}
                replays[index] = Replay(found, logprobs, raw, draws)
        return [replays[index] for index in range(len(requests))]


def _replay_batch(scorer: Scorer, batch: Batch, requests: list[TurnRequest]) -> Tensor:
    """Return each token's margin and two log-probabilities, and the winner and its log-probability, [5, N]."""
    states = scorer.hidden_states(batch)
    spans = [(each.seed, each.start, len(turn.scored)) for each, turn in zip(requests, batch.sequences, strict=True)]
    noise_NK = gumbel_noise_of(spans, scorer.vocab_size, states.hidden_RH.device)
    values_5N = noise_NK.new_empty(5, len(noise_NK))
    for chunk in scorer.logit_chunks(states):
        race = chunk.logits_RV[chunk.rows_N], batch.temperature, noise_NK[chunk.indices_N]
        raw_RV, drawn_N = chunk.logprobs_RV(), sample(*race)
        logprobs_RV = raw_RV if batch.temperature == 1 else chunk.logprobs_RV(batch.temperature)
        own = [margins(*race, chunk.tokens_N), chunk.gather(logprobs_RV), chunk.gather(raw_RV)]
        drawn_N = drawn_N.clamp(max=scorer.vocab_size - 1)  # under NaN, padding can win
        values_5N[:, chunk.indices_N] = torch.stack([*own, drawn_N.float(), logprobs_RV[chunk.rows_N, drawn_N]])
    return values_5N.cpu()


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
