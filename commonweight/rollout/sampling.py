"""The sampling rule of docs/sampling.md, shared by engines and verifiers: seeded Gumbel-max in two levels.

Axes: N positions, V vocabulary, B buckets, S places in a bucket, K = S + B noise values.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from commonweight.protocol import noise
from commonweight.protocol.noise import BUCKET_SIZE


def gumbel_noise(seed: bytes, start: int, count: int, vocab_size: int) -> Tensor:
    """Return the noise of `count` positions from `start`, [count, K], on the CPU. The first sampled token's is 0."""
    return torch.from_numpy(noise.gumbel(noise.words(seed, start, count, vocab_size)))


def gumbel_noise_of(spans: Sequence[tuple[bytes, int, int]], vocab_size: int, device: torch.device) -> Tensor:
    """Return a row of noise for each position of each (seed, start, count), [N, K], on `device`."""
    words_NK = np.concatenate([noise.words(*span, vocab_size) for span in spans])
    return torch.from_numpy(noise.gumbel(words_NK)).to(device)


def sample(logits_NV: Tensor, temperature: float | Tensor, noise_NK: Tensor) -> Tensor:
    """Return the winning token at each position. `temperature` is one number, or one for each position."""
    scores = _GumbelScores(logits_NV, temperature, noise_NK)
    buckets_N = scores.between_buckets().argmax(-1)
    return buckets_N * BUCKET_SIZE + scores.within(buckets_N).argmax(-1)


def margins(logits_NV: Tensor, temperature: float | Tensor, noise_NK: Tensor, tokens_N: Tensor) -> Tensor:
    """Return how far each token was from winning, in nats, at the worse of the two levels.

    It is 0 for the winner, and NaN for NaN logits.
    """
    scores = _GumbelScores(logits_NV, temperature, noise_NK)
    tokens_N = tokens_N.to(logits_NV.device)
    buckets_N = tokens_N // BUCKET_SIZE
    between_N = _distance_to_best(scores.between_buckets(), buckets_N)
    within_N = _distance_to_best(scores.within(buckets_N), tokens_N % BUCKET_SIZE)
    # In a bucket of impossible tokens, the distance is infinity minus infinity.
    return torch.where(between_N.isinf(), between_N, torch.maximum(between_N, within_N))


class _GumbelScores:
    """Logits plus noise, between buckets and within one. The highest wins, and the lowest index among equals."""

    def __init__(self, logits_NV: Tensor, temperature: float | Tensor, noise_NK: Tensor) -> None:
        temperature_N1 = torch.as_tensor(temperature, dtype=torch.float32, device=logits_NV.device).reshape(-1, 1)
        scaled_NV = logits_NV.float() / temperature_N1
        if padding := -logits_NV.shape[-1] % BUCKET_SIZE:
            scaled_NV = torch.nn.functional.pad(scaled_NV, (0, padding), value=-math.inf)
        self._scaled_NBS: Tensor = scaled_NV.unflatten(-1, (-1, BUCKET_SIZE))
        self._noise_NK = noise_NK.to(logits_NV.device)

    def between_buckets(self) -> Tensor:
        return self._scaled_NBS.logsumexp(-1) + self._noise_NK[:, BUCKET_SIZE:]

    def within(self, buckets_N: Tensor) -> Tensor:
        rows_N = torch.arange(len(buckets_N), device=buckets_N.device)
        return self._scaled_NBS[rows_N, buckets_N] + self._noise_NK[:, :BUCKET_SIZE]


def _distance_to_best(scores_NX: Tensor, chosen_N: Tensor) -> Tensor:
    return scores_NX.amax(-1) - scores_NX.gather(-1, chosen_N[:, None])[:, 0]
