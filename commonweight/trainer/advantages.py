"""How much better each episode did than the rest of its group. Importing this does not import torch."""

import math
import statistics
from collections.abc import Sequence

from commonweight.errors import RewardError

MAX_ADVANTAGE = 100.0

# Rewards that are this close, as a share of their size, differ by float32 rounding; near zero, by cancellation.
_RELATIVE_RESIDUE = 1e-6
_ABSOLUTE_RESIDUE = 1e-9


def group_advantages(rewards: Sequence[float], scale: bool) -> list[float]:
    """Each reward minus the mean, over the group's deviation if `scale`, and within ±`MAX_ADVANTAGE`.

    All are exactly zero where the rewards are equal but for rounding, which scaling would otherwise magnify.
    """
    if not all(map(math.isfinite, rewards)):
        raise RewardError("A reward is not a finite number; check the reward function.")
    if not rewards or math.isclose(min(rewards), max(rewards), rel_tol=_RELATIVE_RESIDUE, abs_tol=_ABSOLUTE_RESIDUE):
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    # An outsized group shrinks as a whole, so that its advantages keep their order and still sum to zero.
    smallest_unit = max(abs(reward / MAX_ADVANTAGE - mean / MAX_ADVANTAGE) for reward in rewards)
    unit = max(statistics.pstdev(rewards) if scale else 1.0, smallest_unit)
    return [reward / unit - mean / unit for reward in rewards]
