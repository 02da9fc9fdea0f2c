import json
import math
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils._python_dispatch import TorchDispatchMode

from commonweight.errors import ProtocolError
from commonweight.protocol import noise
from commonweight.rollout import sampling
from commonweight.rollout.chacha import key_streams
from commonweight.rollout.sampling import gumbel_noise, gumbel_noise_of, margins, sample

VECTORS = json.loads((Path(__file__).parents[2] / "docs" / "sampling-vectors.json").read_text())["vectors"]
SEED = bytes(range(32))


def chacha20_block(key: bytes, counter: int, nonce: bytes) -> list[int]:
    initial = struct.unpack("<16I", b"expand 32-byte k" + key + struct.pack("<I", counter) + nonce)
    x = list(initial)
    columns = [(i, 4 + i, 8 + i, 12 + i) for i in range(4)]
    diagonals = [(i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4) for i in range(4)]
    for a, b, c, d in (columns + diagonals) * 10:
        for total, addend, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            x[total] = (x[total] + x[addend]) % 2**32
            word = x[mixed] ^ x[total]
            x[mixed] = (word << bits | word >> 32 - bits) % 2**32
    return [(word + first) % 2**32 for word, first in zip(x, initial, strict=True)]


def vector_logits(vocab_size: int) -> list[float]:
    return [(i * 7919 % 1021) / 64 - 8 for i in range(vocab_size)]


def naive_vector(seed: str, position: int, vocab_size: int, temperature: float) -> dict:
    """docs/sampling.md, followed to the letter without a library."""
    scaled = [logit / temperature for logit in vector_logits(vocab_size)]
    buckets = [scaled[i : i + 256] for i in range(0, vocab_size, 256)]
    nonce = position.to_bytes(12, "little")
    words = [w for n in range(17 + len(buckets) // 16) for w in chacha20_block(bytes.fromhex(seed), n, nonce)]
    noise = [-math.log(-math.log((word + 0.5) / 2**32)) for word in words]
    between = [math.log(sum(map(math.exp, bucket))) + noise[256 + b] for b, bucket in enumerate(buckets)]
    within = [[z + noise[s] for s, z in enumerate(bucket)] for bucket in buckets]
    winner = between.index(max(between))
    token = 256 * winner + within[winner].index(max(within[winner]))
    losers = [(i, *divmod(i, 256)) for i in (0, token ^ 1, vocab_size - 1)]
    return {
        "words": {str(k): words[k] for k in (0, 1, 255, 256)},
        "noise": {str(k): round(noise[k], 6) for k in (0, 1, 255, 256)},
        "token": token,
        "margins": {
            str(i): round(max(max(between) - between[b], max(within[b]) - within[b][s]), 4) for i, b, s in losers
        },
    }


@pytest.mark.parametrize("vector", VECTORS)
def test_the_published_vectors_follow_the_document(vector):
    assert naive_vector(**vector["given"]) == vector["expected"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_rule_gives_the_published_vectors(device):
    for given, expected in ((vector["given"], vector["expected"]) for vector in VECTORS):
        logits_NV = torch.tensor([vector_logits(given["vocab_size"])], device=device)
        noise_NK = gumbel_noise(bytes.fromhex(given["seed"]), given["position"], 1, given["vocab_size"])
        assert {k: noise_NK[0, int(k)].item() for k in expected["noise"]} == pytest.approx(expected["noise"], abs=2e-6)
        assert sample(logits_NV, given["temperature"], noise_NK).item() == expected["token"]
        for token, margin in expected["margins"].items():
            found = margins(logits_NV, given["temperature"], noise_NK, torch.tensor([int(token)]))
            assert found.item() == pytest.approx(margin, abs=1e-4)


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_tokens_follow_the_softmax_across_buckets(temperature):
    draws, vocab_size = 20_000, 600
    logits_V = torch.rand(vocab_size, generator=torch.Generator().manual_seed(0)) + torch.arange(vocab_size) / 600
    tokens_N = sample(logits_V.expand(draws, -1), temperature, gumbel_noise(SEED, 0, draws, vocab_size))
    expected_V = (logits_V.double() / temperature).softmax(-1) * draws
    counts_V = tokens_N.bincount(minlength=vocab_size)
    assert chisquare(counts_V, expected_V).pvalue > 0.001
    assert chisquare(*([part.sum() for part in x_V.split(256)] for x_V in (counts_V, expected_V))).pvalue > 0.001


def test_only_the_winner_has_no_margin():
    logits_NV = torch.randn(600, generator=torch.Generator().manual_seed(0)).expand(600, -1)
    noise_NK = gumbel_noise(SEED, 0, 1, 600).expand(600, -1)
    margins_N = margins(logits_NV, 0.8, noise_NK, torch.arange(600))
    assert (margins_N <= 0).nonzero().tolist() == [[sample(logits_NV, 0.8, noise_NK)[0]]]


def test_each_row_has_its_own_temperature():
    logits_NV = 3 * torch.randn(50, 600, generator=torch.Generator().manual_seed(0))
    noise_NK = gumbel_noise(SEED, 0, 50, 600)
    mixed_N = sample(logits_NV, torch.tensor([0.3, 2.0] * 25), noise_NK)
    assert mixed_N[::2].equal(sample(logits_NV, 0.3, noise_NK)[::2])
    assert mixed_N[1::2].equal(sample(logits_NV, 2.0, noise_NK)[1::2])


def test_an_impossible_token_has_an_infinite_margin():
    logits_NV = torch.zeros(2, 600).index_fill(1, torch.arange(200, 600), -math.inf)
    assert margins(logits_NV, 1.0, gumbel_noise(SEED, 0, 2, 600), torch.tensor([210, 599])).isposinf().all()


SPANS = [(SEED, 0, 3), (b"\xff" * 32, 2**32 - 2, 4), (bytes(32), 5, 0), (SEED[::-1], 15_900, 300)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("vocab_size", [1, 4096, 151_936])
def test_a_device_makes_the_references_words_and_noise(vocab_size, device):
    device, words_NK = torch.device(device), np.concatenate([noise.words(*span, vocab_size) for span in SPANS])
    assert np.array_equal(key_streams(SPANS, words_NK.shape[1], device).cpu().numpy().view(np.uint32), words_NK)
    for spans in (SPANS, SPANS[:2]):  # many positions, and few
        found_NK = sampling._noise_made_on(device, spans, vocab_size).cpu()
        expected_NK = torch.cat([gumbel_noise(*span, vocab_size) for span in spans])
        torch.testing.assert_close(found_NK, expected_NK, atol=0, rtol=2**-23)


def test_a_seed_of_the_wrong_length_shifts_no_other():
    with pytest.raises(ProtocolError, match="32 bytes"):
        key_streams([(bytes(31), 0, 1), (bytes(33), 0, 1)], 16, torch.device("cpu"))


def test_few_positions_take_few_kernels_and_sampling_reads_nothing_back():
    class Count(TorchDispatchMode):
        kernels = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.kernels += not func.is_view
            return func(*args, **kwargs or {})

    meta = torch.device("meta")  # it has no values, so whatever would wait for a GPU's raises
    for spans, most in ((SPANS[:2], 12), (SPANS, 480)):
        with Count() as count:
            noise_NK = sampling._noise_made_on(meta, spans, 600)
        assert count.kernels <= most
    logits_NV = torch.empty(len(noise_NK), 600, device=meta)
    assert margins(logits_NV, 0.7, noise_NK, sample(logits_NV, 0.7, noise_NK)).shape == (307,)


@pytest.mark.gpu
@pytest.mark.parametrize("spans", [SPANS, SPANS[:2]])
def test_noise_and_sampling_never_wait_for_a_gpu(spans):
    rows = sum(count for _, _, count in spans)
    logits_NV = torch.randn(rows, 600, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        noise_NK = gumbel_noise_of(spans, 600, logits_NV.device)
        margins_N = margins(logits_NV, 0.7, noise_NK, sample(logits_NV, torch.full((rows,), 0.7), noise_NK))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not margins_N.any()
