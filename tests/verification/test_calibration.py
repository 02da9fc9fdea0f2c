import math

import pytest
import torch
from msgspec.structs import astuple

from commonweight.errors import CommonweightError, UsageError
from commonweight.model.loading import write_policy
from commonweight.rollout.interface import TurnRequest
from commonweight.rollout.sampling import gumbel_noise, margins, sample
from commonweight.verification.calibration import UpcastProducts
from commonweight.verification.replay import Replayer
from commonweight.verification.tolerances import THRESHOLDS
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
