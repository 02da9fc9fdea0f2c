import math

import pytest

from commonweight.errors import RewardError
from commonweight.trainer.advantages import MAX_ADVANTAGE, group_advantages


def test_an_advantage_is_the_reward_minus_the_mean():
    assert group_advantages([0, 0, 0, 2], scale=False) == [-0.5, -0.5, -0.5, 1.5]
    assert group_advantages([1, 5], scale=True) == [-1, 1]


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(
    "rewards", [[0.35] * 8, [0.1 + 0.2, 0.3], [0.35, 0.3499999940395355], [0.0, 0.1 + 0.2 - 0.3], [7.0], []]
)
def test_equal_rewards_and_rounding_residue_give_exactly_zero(rewards, scale):
    assert group_advantages(rewards, scale) == [0.0] * len(rewards)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("rewards", [[0, 1e-8, 2e-8], [0, 1, 1e9], [-1.7e308, 1e308, 1.7e308]])
def test_advantages_are_bounded_and_keep_their_order(rewards, scale):
    low, middle, high = advantages = group_advantages(rewards, scale)
    assert -MAX_ADVANTAGE <= low < middle < high <= MAX_ADVANTAGE
    assert sum(advantages) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_reward_must_be_finite(bad):
    with pytest.raises(RewardError):
        group_advantages([0, bad], scale=False)
