"""The arithmetic of benchmarks/waste.py."""

import pytest
import torch
from msgspec.structs import replace

from benchmarks.races import RACES, Races, race_once
from benchmarks.waste import expect
from commonweight.protocol.thresholds import EXACT_TOKENS, Ties
from commonweight.rollout.sampling import gumbel_noise, margins, sample
from commonweight.verification.tolerances import THRESHOLDS


def test_the_benchmarks_races_follow_the_sampling_rule():
    exact_V, errors_V = torch.randn(2, 768, generator=torch.Generator().manual_seed(0))
    node_V, noise_RK = exact_V + 0.3 * errors_V, gumbel_noise(bytes(32), 0, 200, 768)
    expected_R = margins(exact_V.expand(200, -1), 1.0, noise_RK, sample(node_V.expand(200, -1), 1.0, noise_RK))
    assert expected_R.any()
    torch.testing.assert_close(race_once(node_V, exact_V, noise_RK)[0], expected_R)


def test_a_flip_over_its_tolerance_wastes_the_tokens_from_it_on():
    thresholds = replace(THRESHOLDS["float16"], ties=Ties(scale=0.01, tokens=10))
    races = Races(100, positions=[0, 0, 90], margins=[0.02, 0.03, 0.001], leads=[0.001] * 100)
    found = expect([races], thresholds, 100)
    assert found["cuts_per_turn"] == 2 / RACES
    assert found["waste"] == pytest.approx((100 + 10) / RACES / 100, rel=0.01)
    assert found["free_choices_per_1000"] == pytest.approx(10 * (100 - EXACT_TOKENS))
