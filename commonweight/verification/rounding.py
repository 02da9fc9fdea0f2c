"""From a turn's logits in a node's precision and in float32, to the tolerances that their difference calls for.

They give two distributions at each position, q and p. No noise has to be tried: what a Gumbel race does on average
follows from the errors log q - log p.

Axes: T tokens, V vocabulary, B buckets, S places in a bucket, X either of those.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from commonweight.protocol.noise import BUCKET_SIZE
from commonweight.verification.tolerances import FLIP_HEADROOM, GAP_SPREADS, MARGIN_SPREADS, MEAN_HEADROOM, Tolerances

_IMPOSSIBLE = -1e4  # a log-probability for padding, which is finite so that two of them can be subtracted
_LARGEST_EXPONENT = 80  # that float32 holds


def tolerances_for(exact_TV: Tensor, rounded_TV: Tensor, temperature: float) -> Tolerances:
    """Return the tolerances that one turn's rounding calls for, with headroom. Means are taken under q."""
    log_q_TV, log_p_TV = ((each_TV / temperature).log_softmax(-1) for each_TV in (rounded_TV, exact_TV))
    q_TV, errors_TV = log_q_TV.exp(), log_q_TV - log_p_TV
    gaps_TV = (rounded_TV.log_softmax(-1) - exact_TV.log_softmax(-1)).abs()

    def mean(values_TV: Tensor) -> float:
        return float((q_TV * values_TV).sum(-1).mean())

    # KL(q || p), which bounds the mean margin. The second term's mean is 0, and with it no large terms have to cancel.
    divergence = mean(errors_TV + errors_TV.neg().clamp(max=_LARGEST_EXPONENT).expm1())
    flip_rate = min(float(_flip_chances(log_q_TV, log_p_TV).mean()), 1)
    return Tolerances(
        margin=MARGIN_SPREADS * mean(errors_TV.square()) ** 0.5,
        gap=GAP_SPREADS * mean(gaps_TV.square()) ** 0.5,
        mean_margin=MEAN_HEADROOM * divergence,
        mean_gap=MEAN_HEADROOM * mean(gaps_TV),
        flip_rate=flip_rate,
        flip_margin=FLIP_HEADROOM * divergence / flip_rate if flip_rate > 0 else 0,
    )


def _flip_chances(log_q_TV: Tensor, log_p_TV: Tensor) -> Tensor:
    """Return the chance at each position that q and p draw different tokens, at either level of the sampling rule."""
    log_q_TBS, log_p_TBS = (
        pad(each_TV, (0, -each_TV.shape[-1] % BUCKET_SIZE), value=_IMPOSSIBLE).unflatten(-1, (-1, BUCKET_SIZE))
        for each_TV in (log_q_TV, log_p_TV)
    )
    log_q_TB, log_p_TB = log_q_TBS.logsumexp(-1), log_p_TBS.logsumexp(-1)
    within_TB = _swap_chance(log_q_TBS.softmax(-1), log_q_TBS - log_p_TBS)
    q_TB = log_q_TB.exp()
    return _swap_chance(q_TB, log_q_TB - log_p_TB) + torch.sum(q_TB * within_TB, dim=-1)


def _swap_chance(q_X: Tensor, errors_X: Tensor) -> Tensor:
    """Return the chance that small errors change a race's winner: over all pairs, q_i q_j |error_i - error_j|."""
    errors_X, order_X = errors_X.sort(-1)
    q_X = q_X.gather(-1, order_X)
    errors_X = errors_X - (q_X * errors_X).sum(-1, keepdim=True)
    # Each error is added for the mass that sorts before it, and subtracted for the mass after it.
    return torch.sum(q_X * errors_X * (2 * q_X.cumsum(-1) - q_X - 1), dim=-1)
