import math

import numpy as np
import pytest

from commonweight.verification.tolerances import FLIP_HEADROOM, FLOORS, GAP_SPREADS, Tolerances
from commonweight.verification.trusted_sample import TrustedSample

MEASURED = FLOORS["float16"]._replace(flip_rate=0.002, flip_margin=0.01)


def result(factor, tokens=8192):
    """The margins and gaps of a node whose errors are `factor` times those that `MEASURED` allows for."""
    margins_T = np.zeros(tokens)
    margins_T[: round(tokens * factor * MEASURED.flip_rate)] = factor * MEASURED.flip_margin / FLIP_HEADROOM
    return margins_T, np.full(tokens, factor * MEASURED.gap / GAP_SPREADS)


def after(results):
    sample = TrustedSample()
    for each in results:
        sample.add(*each, MEASURED)
    return sample.loosen(MEASURED)


def test_noisier_hardware_loosens_each_tolerance_by_as_much():
    found = after([result(1.5)] * 16)
    for name in ("margin", "gap", "flip_rate", "flip_margin"):
        assert getattr(found, name) == pytest.approx(1.5 * getattr(MEASURED, name), rel=0.03)
    assert found.mean_gap > MEASURED.mean_gap and found.mean_margin > MEASURED.mean_margin


@pytest.mark.parametrize("results", [[result(1.5, 10**5)] * 7, [result(1.5, 64)] * 200, [result(0.3)] * 64, []])
def test_few_results_few_tokens_and_quieter_hardware_change_nothing(results):
    assert after(results) == MEASURED


def test_a_few_flips_say_nothing_of_ties():
    found = after([result(1.5, 2048)] * 8)
    assert found.gap > MEASURED.gap and found.flip_margin == MEASURED.flip_margin


def test_nothing_is_loosened_more_than_twofold():
    assert after([result(4)] * 16) == MEASURED.times(2)


def test_float32_nodes_and_broken_ones_are_left_out():
    margins_T, gaps_T = result(1)
    others = [result(0.002), result(50), (margins_T + math.nan, gaps_T), (margins_T, gaps_T + math.nan), result(1, 0)]
    assert after([result(1.5), *others] * 16) == after([result(1.5)] * 16)


def test_old_results_are_forgotten():
    assert after([result(2)] * 256 + [result(0.5)] * 256) == MEASURED


@pytest.mark.parametrize("floor", FLOORS.values(), ids=FLOORS)
def test_thresholds_give_back_their_tolerances(floor):
    assert Tolerances.of(floor.thresholds()).thresholds() == floor.thresholds()
