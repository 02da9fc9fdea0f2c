import math

import pytest
from msgspec.structs import replace

from benchmarks.engines import Engine
from commonweight.model.loading import write_policy
from commonweight.protocol.tokens import fingerprint, fingerprint_nats
from commonweight.rollout.interface import SampledTurn, TurnRequest
from commonweight.verification.replay import Replayer
from commonweight.verification.self_test import PROBE_TOKENS, self_test
from commonweight.verification.tolerances import THRESHOLDS
from tests.tiny import tiny_model

REQUESTS = [TurnRequest(list(range(n, 2 * n + 3)), n.to_bytes(32), 1.0, 8 + n, [n]) for n in range(12)]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return write_policy(tiny_model("llama"), tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="module")
def reference(policy):
    replayer = Replayer("float32", "cpu", None)
    replayer.load(policy)
    turns = replayer.probe(REQUESTS)
    assert max(len(turn.tokens) for turn in turns) == PROBE_TOKENS
    return [SampledTurn(turn.tokens, fingerprint_nats(fingerprint(turn.logprobs)).tolist()) for turn in turns]


@pytest.mark.parametrize("precision", THRESHOLDS)
def test_an_honest_node_passes(policy, reference, precision):
    assert self_test(reference, Engine(policy, precision).generate(REQUESTS), THRESHOLDS[precision]) is None


def test_one_near_tie_that_falls_the_other_way_passes(reference):
    assert self_test(reference, [SampledTurn([299], [-1.0]), *reference[1:]], THRESHOLDS["float32"]) is None


def test_too_low_a_precision_fails(policy, reference):
    own = Engine(policy, "bfloat16").generate(REQUESTS)
    assert "higher precision" in self_test(reference, own, THRESHOLDS["float32"])


@pytest.mark.parametrize("thresholds", THRESHOLDS.values(), ids=THRESHOLDS)
def test_other_noise_fails(policy, reference, thresholds):
    own = Engine(policy).generate([replace(request, seed=b"x" * 32) for request in REQUESTS])
    assert "12 of 12 test turns differ" in self_test(reference, own, thresholds)


def test_nonsense_gets_a_sentence(reference):
    thresholds = THRESHOLDS["float16"]
    assert self_test([], [], thresholds) is None
    assert self_test(reference, [], thresholds)
    assert self_test(reference, [SampledTurn([], [])] * len(reference), thresholds)
    assert self_test(reference, [replace(t, logprobs=[math.nan] * len(t.tokens)) for t in reference], thresholds)
