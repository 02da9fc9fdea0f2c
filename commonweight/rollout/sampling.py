"""The sampling rule of docs/sampling.md, shared by engines and verifiers: seeded Gumbel-max in two levels.

Axes: N positions, V vocabulary, B buckets, S places in a bucket, K = S + B noise values.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from commonweight.model.devices import send
from commonweight.protocol import noise
from commonweight.protocol.noise import BUCKET_SIZE
from commonweight.rollout.chacha import key_streams

_FEW_POSITIONS = 256  # up to here, the host should make the words sooner than it could launch the cipher's kernels


def gumbel_noise(seed: bytes, start: int, count: int, vocab_size: int) -> Tensor:
    """Return the noise of `count` positions from `start`, [count, K], on the CPU."""
    return torch.from_numpy(noise.gumbel(noise.words(seed, start, count, vocab_size)))


def gumbel_noise_of(spans: Sequence[tuple[bytes, int, int]], vocab_size: int, device: torch.device) -> Tensor:
    """Return a row of noise for each position of each (seed, start, count), [N, K], on `device`.

    CUDA makes its own, without the host waiting for it. A CPU is faster with the reference, and MPS has no float64.
    """
    if device.type == "cuda":
        return _noise_made_on(device, spans, vocab_size)
    return torch.from_numpy(noise.gumbel(_reference_words(spans, vocab_size))).to(device)


def sample(logits_NV: Tensor, temperature: float | Tensor, noise_NK: Tensor) -> Tensor:
    """Return the winning token at each position. `temperature` is one number, or one for each position."""
    return Race(logits_NV, temperature, noise_NK).winners()


def margins(logits_NV: Tensor, temperature: float | Tensor, noise_NK: Tensor, tokens_N: Tensor) -> Tensor:
    """Return how far each token was from winning, in nats."""
    return Race(logits_NV, temperature, noise_NK).margins(tokens_N)


def logprobs_of(logits_NV: Tensor, tokens_N: Tensor, temperature: float | Tensor | None = None) -> Tensor:
    """Return each token's log-probability, at `temperature` if there is one."""
    scaled_NV = logits_NV.float() if temperature is None else _tempered(logits_NV, temperature)
    return scaled_NV.log_softmax(-1).gather(-1, tokens_N[:, None])[:, 0]


class Race:
    """Logits plus noise, between buckets and within one. The highest wins, and the lowest index among equals."""

    def __init__(self, logits_NV: Tensor, temperature: float | Tensor, noise_NK: Tensor) -> None:
        scaled_NV = _tempered(logits_NV, temperature)
        if padding := -logits_NV.shape[-1] % BUCKET_SIZE:
            scaled_NV = torch.nn.functional.pad(scaled_NV, (0, padding), value=-math.inf)
        self._scaled_NBS: Tensor = scaled_NV.unflatten(-1, (-1, BUCKET_SIZE))
        self._noise_NK = send(noise_NK, logits_NV.device)
        self._between_NB: Tensor = self._scaled_NBS.logsumexp(-1) + self._noise_NK[:, BUCKET_SIZE:]

    def winners(self) -> Tensor:
        buckets_N = self._between_NB.argmax(-1)
        return buckets_N * BUCKET_SIZE + self._within(buckets_N).argmax(-1)

    def margins(self, tokens_N: Tensor) -> Tensor:
        """Return each token's distance to the best, at the worse of the two levels. It is NaN for NaN logits."""
        tokens_N = send(tokens_N, self._between_NB.device)
        buckets_N = tokens_N // BUCKET_SIZE
        between_N = _distance_to_best(self._between_NB, buckets_N)
        within_N = _distance_to_best(self._within(buckets_N), tokens_N % BUCKET_SIZE)
        # In a bucket of impossible tokens, the distance is infinity minus infinity.
        return torch.where(between_N.isinf(), between_N, torch.maximum(between_N, within_N))

    def _within(self, buckets_N: Tensor) -> Tensor:
        rows_N = torch.arange(len(buckets_N), device=buckets_N.device)
        return self._scaled_NBS[rows_N, buckets_N] + self._noise_NK[:, :BUCKET_SIZE]


def _tempered(logits_NV: Tensor, temperature: float | Tensor) -> Tensor:
    if not isinstance(temperature, Tensor):  # given a plain number, CUDA would multiply by its rounded reciprocal
        temperature = torch.full((1,), temperature, dtype=torch.float32, device=logits_NV.device)
    return logits_NV.float() / send(temperature.float(), logits_NV.device).reshape(-1, 1)


def _noise_made_on(device: torch.device, spans: Sequence[tuple[bytes, int, int]], vocab_size: int) -> Tensor:
    if sum(count for _, _, count in spans) <= _FEW_POSITIONS:
        words_NK = send(torch.from_numpy(_reference_words(spans, vocab_size).view(np.int32)), device)
    else:
        words_NK = key_streams(spans, noise.noise_width(vocab_size), device)
    uniforms_NK = words_NK.double().remainder_(2**32).add_(0.5).div_(2**32)  # the remainder reads them as unsigned
    return uniforms_NK.log_().neg_().log_().neg_().float()


def _reference_words(spans: Sequence[tuple[bytes, int, int]], vocab_size: int) -> NDArray[np.uint32]:
    return np.concatenate([noise.words(*span, vocab_size) for span in spans])


def _distance_to_best(scores_NX: Tensor, chosen_N: Tensor) -> Tensor:
    return scores_NX.amax(-1) - scores_NX.gather(-1, chosen_N[:, None])[:, 0]
