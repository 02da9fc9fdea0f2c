"""Token-level GRPO with INTELLECT-2's two-sided clip. Callers sum over tokens and divide by the whole batch's count."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from commonweight.trainer.config import TrainConfig

_MAX_KL_LOG_RATIO = 20.0  # keeps the estimate's exponential finite


class TokenLosses(NamedTuple):
    loss_N: Tensor
    clipped_N: Tensor
    kl_N: Tensor


def grpo_losses(
    logprobs_N: Tensor,
    entropy_N: Tensor,
    sampled_logprobs_N: Tensor,
    reference_logprobs_N: Tensor | None,
    advantages_N: Tensor,
    config: TrainConfig,
) -> TokenLosses:
    """`-min(min(r, delta) A, clip(r, 1 - epsilon, 1 + epsilon) A)` for the ratio r, with the KL and entropy terms."""
    log_ratio_N = logprobs_N - sampled_logprobs_N
    log_delta = math.log(config.clip_delta)
    ratio_N = log_ratio_N.clamp(max=log_delta).exp()  # capped first: the gradient through an infinite ratio is NaN
    free_N = ratio_N * advantages_N
    held_N = ratio_N.clamp(1 - config.clip_epsilon, 1 + config.clip_epsilon) * advantages_N
    clipped_N = (held_N < free_N) | ((log_ratio_N > log_delta) & (advantages_N < 0))
    kl_N = torch.zeros_like(logprobs_N) if reference_logprobs_N is None else _kl(logprobs_N, reference_logprobs_N)
    loss_N = -torch.minimum(free_N, held_N) + config.kl_weight * kl_N - config.entropy_weight * entropy_N
    return TokenLosses(loss_N, clipped_N, kl_N)


def entropy(logprobs_RV: Tensor) -> Tensor:
    # A token that the model rules out would otherwise add zero times infinity.
    return -logprobs_RV.clamp(min=-1e4).mul_(logprobs_RV.exp()).sum(dim=-1)


def _kl(logprobs_N: Tensor, reference_logprobs_N: Tensor) -> Tensor:
    """GRPO's estimate from the sampled token alone, which is never negative."""
    log_ratio_N = (reference_logprobs_N - logprobs_N).clamp(max=_MAX_KL_LOG_RATIO)
    return log_ratio_N.expm1() - log_ratio_N
