import math

import pytest
import torch
from msgspec.structs import astuple, replace

from commonweight.errors import CommonweightError, UsageError
from commonweight.model.loading import write_policy
from commonweight.rollout.interface import TurnRequest
from commonweight.rollout.sampling import gumbel_noise, margins, sample
from commonweight.verification.calibration import UpcastProducts
from commonweight.verification.replay import Replayer
from commonweight.verification.rounding import tolerances_for
from commonweight.verification.tolerances import FLIP_HEADROOM, FLOORS, THRESHOLDS, Tolerances
from tests.tiny import tiny_model


def requests(count=4, temperature=1.0, length=5):
    return [TurnRequest([n + 1, *range(length + n)], n.to_bytes(32), temperature, 6, []) for n in range(count)]


def replayer_of(model, folder):
    replayer = Replayer("float32", "cpu", None)
    replayer.load(write_policy(model, folder))
    return replayer


@pytest.fixture(scope="module")
def touchy(tmp_path_factory):
    """Large weights magnify rounding."""
    return replayer_of(tiny_model("llama", initializer_range=0.6), tmp_path_factory.mktemp("policy"))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "mamba"])
def test_no_threshold_is_below_its_floor(architecture, tmp_path):
    replayer = replayer_of(tiny_model(architecture), tmp_path)
    assert replayer.calibrate(requests(), "float32") == THRESHOLDS["float32"]
    for precision in ("float16", "bfloat16"):
        found = replayer.calibrate(requests(2), precision)
        assert all(a >= b for a, b in zip(astuple(found)[:-1], astuple(THRESHOLDS[precision]), strict=False))


def test_a_touchy_model_a_coarse_precision_and_a_low_temperature_each_get_looser_thresholds(touchy):
    float16 = touchy.calibrate(requests(), "float16")
    assert (
        THRESHOLDS["float16"].mean_margin < float16.mean_margin < touchy.calibrate(requests(), "bfloat16").mean_margin
    )
    assert touchy.calibrate(requests(temperature=0.05), "float16").margin > float16.margin


def test_easy_prompts_do_not_tighten_what_a_hard_one_needs(touchy):
    alone = [touchy.calibrate([each], "bfloat16").mean_gap for each in requests()]
    assert touchy.calibrate(requests(), "bfloat16").mean_gap == pytest.approx(max(alone), rel=0.2)


def test_no_prompt_and_a_long_one(touchy):
    assert touchy.calibrate([], "float16") == THRESHOLDS["float16"]
    assert touchy.calibrate(requests(1, length=290), "float16").margin >= THRESHOLDS["float16"].margin


def test_a_model_that_overflows_in_float16_is_sent_to_bfloat16(tmp_path):
    model = tiny_model("llama")
    model.model.layers[0].mlp.down_proj.weight.data *= 1e6
    replayer = replayer_of(model, tmp_path)
    with pytest.raises(UsageError, match=r'overflows in float16.*"bfloat16"'):
        replayer.calibrate(requests(), "float16")
    replayer.calibrate(requests(), "bfloat16")


def test_broken_weights_are_not_taken_for_an_overflow(tmp_path):
    model = tiny_model("llama")
    model.model.norm.weight.data[0] = math.nan
    replayer = replayer_of(model, tmp_path)
    with pytest.raises(CommonweightError, match="broken"):
        replayer.calibrate(requests(), "float16")
    with pytest.raises(CommonweightError, match="broken"):
        replayer.probe(requests())


def test_a_long_context_is_read_in_both_precisions_and_its_errors_count(tmp_path):
    replayer = replayer_of(tiny_model("gpt2"), tmp_path)
    long = [replace(each, max_tokens=400) for each in requests()]
    short = [replace(each, max_tokens=200) for each in requests()]
    usual = replayer.calibrate(short, "float16")

    model = tiny_model("gpt2")
    model.transformer.wpe.weight.data[300:] += 200  # a layer norm takes this out again, but not what it rounds away
    replayer = replayer_of(model, tmp_path)
    assert replayer.calibrate(short, "float16") == usual
    found = replayer.calibrate(long, "float16")
    assert found.margin > 2 * usual.margin and found.ties.scale > 2 * usual.ties.scale


def test_bans_follow_the_worst_turn_and_ties_the_typical_one():
    usual = FLOORS["float16"]
    found = Tolerances.for_turns([usual.times(0.5), usual, usual.times(9)])
    assert found == usual.times(9)._replace(flip_rate=usual.flip_rate, flip_margin=usual.flip_margin)


@pytest.mark.parametrize(("spread", "temperature"), [(1, 1.0), (3, 0.5)])
def test_flips_are_as_common_and_as_large_as_in_real_races(spread, temperature):
    exact_TV, errors_TV = torch.randn(2, 8, 600, generator=torch.Generator().manual_seed(0))
    exact_TV = spread * exact_TV
    rounded_TV = exact_TV + 0.04 * errors_TV
    noise_NK = gumbel_noise(bytes(32), 0, 16_000, 600)
    tokens_N = sample(rounded_TV.repeat(2000, 1), temperature, noise_NK)
    margins_N = margins(exact_TV.repeat(2000, 1), temperature, noise_NK, tokens_N)
    found = tolerances_for(exact_TV, rounded_TV, temperature)
    assert found.flip_rate == pytest.approx(float((margins_N > 0).float().mean()), rel=0.15)
    assert found.flip_margin / FLIP_HEADROOM == pytest.approx(float(margins_N[margins_N > 0].mean()), rel=0.15)


def test_a_floor_follows_the_temperature_as_real_errors_do():
    exact_TV, errors_TV = torch.randn(2, 2000, 300, generator=torch.Generator().manual_seed(0))
    warm, cold = (tolerances_for(8 * exact_TV, 8 * exact_TV + 0.01 * errors_TV, each) for each in (1, 0.5))
    for name in ("flip_rate", "flip_margin", "mean_margin", "mean_gap"):
        assert getattr(warm.at(0.5), name) == pytest.approx(getattr(cold, name), rel=0.35)


def test_the_mean_margin_is_just_under_the_kl_divergence():
    generator = torch.Generator().manual_seed(0)
    exact_V, errors_V = torch.randn(2, 600, generator=generator)
    rounded_V = exact_V + 0.3 * errors_V
    noise_NK = gumbel_noise(bytes(32), 0, 8000, 600)
    tokens_N = sample(rounded_V.expand(8000, -1), 1.0, noise_NK)
    mean = margins(exact_V.expand(8000, -1), 1.0, noise_NK, tokens_N).mean()
    divergence = (rounded_V.softmax(0) * (rounded_V.log_softmax(0) - exact_V.log_softmax(0))).sum()
    assert mean == pytest.approx(float(divergence), rel=0.1)


def test_upcast_products_are_rounded_once():
    left, right = torch.randn(2, 16, 16).half()
    with UpcastProducts():
        found = torch.nn.functional.linear(left, right, None)
    assert torch.equal(found, (left.float() @ right.float().T).half())
