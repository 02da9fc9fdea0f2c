import math
import random
from itertools import combinations
from statistics import fmean

import pytest

from benchmarks.selection import STRATEGIES, groups_until_found, honest, honest_keys_found
from commonweight.verification.selection import BETS, compare
from commonweight.verification.standing import Standings

HIGH = (50.0,) * len(BETS)  # so that no step is cut off at 0


@pytest.mark.parametrize("rewards", [[0, 0, 0, 1, 1, 1, 1], [0.3, -2, 1e9, 0.3, 7], [0, 1]])
def test_the_exponential_of_a_step_has_a_mean_of_one_over_all_ways_of_dealing(rewards):
    for count in range(1, len(rewards)):
        deals = [
            compare(HIGH, [rewards[i] for i in own], [each for i, each in enumerate(rewards) if i not in own])
            for own in combinations(range(len(rewards)), count)
        ]
        assert [fmean(math.exp(score - 50) for score in bet) for bet in zip(*deals, strict=True)] == pytest.approx(
            [1] * 4
        )


def test_a_flat_group_is_no_evidence_and_the_largest_group_does_not_overflow():
    assert compare(HIGH, [1] * 4, [1] * 4) == pytest.approx(HIGH)
    assert all(map(math.isfinite, compare(HIGH, range(512, 1024), range(512))))


@pytest.mark.parametrize("name", ["better of two", "worse of two"])
def test_a_key_that_selects_is_found_and_none_of_its_mates(name):
    rng = random.Random(0)
    groups, framed = groups_until_found(STRATEGIES[name], rng, rng.random)
    assert groups <= 300 and not framed


def test_no_honest_key_is_found():
    assert honest_keys_found(random.Random(0), keys=100, groups=200)[0] == 0


def first_found(keys, trusted=(), groups=1500, renew=None):
    """The first of `keys` selects, under a new name every `renew` groups."""
    rng, standings = random.Random(0), Standings({})
    for number in range(groups):
        rewards = {}
        for key in rng.sample(keys, 2):
            selects = key == keys[0]
            name = f"{key} {number // renew}" if selects and renew else key
            rewards[name] = (STRATEGIES["better of two"] if selects else honest)(rng.random)
        if found := [
            (key, each.selects) for key, each in standings.compare_rewards(rewards, trusted).items() if each.selects
        ]:
            return found
    return []


def test_of_two_keys_alone_neither_is_blamed_unless_the_other_is_trusted():
    assert first_found(["selector", "honest"]) == []
    [(key, reason)] = first_found(["selector", "ours"], trusted={"ours"})
    assert key == "selector" and "higher than those of other nodes" in reason
    assert [key for key, _ in first_found(["selector", "a", "b"])] == ["selector"]


def test_a_selector_that_keeps_changing_its_key_gets_no_honest_one_banned():
    assert first_found(["selector", "a", "b"], groups=3000, renew=30) == []
