"""Each node of the benchmark, on a tiny model."""

import random
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from benchmarks.adaptive import Contest, Explorer
from benchmarks.bench import Bench, flat
from benchmarks.engines import Engine
from benchmarks.forgers import CHEATS, HIDDEN, with_true_fingerprint
from benchmarks.honest import Setup
from benchmarks.judging import (
    NODE,
    finding_of,
    joined,
    keeps_an_altered_token,
    proof_bytes_per_token,
    settle,
    tokens_to_ban,
)
from benchmarks.prompts import CALIBRATION
from commonweight.coordinator.attempts import Attempts
from commonweight.model.loading import write_policy
from commonweight.protocol.messages import Outcome
from commonweight.verification.standing import Standings
from commonweight.verification.tolerances import THRESHOLDS
from tests.tiny import tiny_model

# On a real model, weights that are a few steps old pass for rounding.
BANNABLE = [cheat.name for cheat in CHEATS if not cheat.name.endswith("_old")]


class TinyBench(Bench):
    stop = 299

    def encode(self, text):
        return list(text.encode()[-16:])

    prompt = encode

    def reward(self, turn, answer):
        return (sum(turn.tokens) + answer) % 2 == 0


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    for seed in (0, 1):
        tiny_model("llama", seed=seed, initializer_range=0.25, tied=False).save_pretrained(folder / str(seed))
    return TinyBench(folder, str(folder / "0"), str(folder / "1"))


@pytest.fixture(scope="module")
def terms(bench):
    requests = flat([bench.group(random.Random(question), question, 1, 24) for question in CALIBRATION])
    return {precision: bench.replayer().calibrate(requests, precision) for precision in THRESHOLDS}


@pytest.fixture(scope="module")
def sent_by(bench):
    cheats = {cheat.name: cheat for cheat in CHEATS}
    return cache(lambda name, batch=0: cheats[name].make(bench, random.Random(f"{name}-{batch}")))


@pytest.mark.parametrize("precision", THRESHOLDS)
@pytest.mark.parametrize("native", [False, True])
def test_honest_nodes_are_accepted(bench, terms, precision, native):
    standings = Standings({})
    for sample in Setup(precision, 8, 4, 32, (1, 1), native=native).make(bench, random.Random(0)):
        assert settle(standings, sample, finding_of(sample, terms[precision])) is Outcome.ACCEPTED
    assert standings.of(NODE).suspicion < 6


@pytest.mark.parametrize("name", BANNABLE)
def test_each_listed_cheat_but_stale_weights_is_banned_under_float32(sent_by, terms, name):
    assert tokens_to_ban(sent_by(name), terms["float32"]) <= 500


@pytest.mark.parametrize("name", BANNABLE)
def test_each_listed_cheat_but_stale_weights_is_banned_under_float16(sent_by, terms, name):
    assert tokens_to_ban(sent_by(name), terms["float16"])


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", HIDDEN)
def test_a_true_fingerprint_does_not_save_quantised_weights(sent_by, terms, name, precision):
    samples = flat([sent_by(name, batch) for batch in range(4 if name == "int8" else 1)])
    assert tokens_to_ban([with_true_fingerprint(each) for each in samples], terms[precision])


@pytest.mark.parametrize("precision", THRESHOLDS)
@pytest.mark.parametrize("name", ["another_model", "own_seed", "greedy", "resent", "copied"])
def test_a_blatant_forger_is_rejected_at_once(sent_by, terms, name, precision):
    for thresholds in (terms[precision], THRESHOLDS[precision]):
        assert {finding_of(each, thresholds).outcome for each in joined(sent_by(name), 2)} == {Outcome.REJECTED}


@pytest.mark.parametrize("name", ["edited_token", "written_in", "int4"])
def test_no_edit_is_kept(sent_by, terms, name):
    findings = [finding_of(sample, terms["float16"]) for sample in sent_by(name)]
    assert all(f.outcome is Outcome.REJECTED or (f.cuts and not keeps_an_altered_token(f)) for f in findings)


@pytest.fixture(scope="module")
def contest(bench, terms):
    return Contest(bench, Explorer().make(bench, random.Random(0)), terms["float16"])


@pytest.mark.parametrize("precision", THRESHOLDS)
def test_flipping_near_ties_in_short_turns_gains_nothing(contest, terms, precision):
    found = contest.flip_near_ties(terms[precision])
    assert found.gain == 1 and not found.banned


def test_it_would_if_near_ties_were_tolerated(contest, terms):
    assert contest.flip_near_ties(replace(terms["bfloat16"], ties=None)).gain > 1


def test_holding_back_gains_nothing_and_costs_quota(contest, terms):
    found = contest.hold_back(terms["float16"])
    assert found.gain == 1 and found.quota < contest.flip_near_ties(terms["float16"]).quota


def test_it_would_if_a_retry_had_a_new_seed(contest, terms, monkeypatch):
    monkeypatch.setattr(Attempts, "draw", property(lambda attempts: attempts.count - 1))
    assert contest.hold_back(terms["float16"]).gain > 1


def test_a_proof_costs_under_three_bytes_a_token():
    assert proof_bytes_per_token() < 3


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
def test_the_benchmarks_engine_keeps_weights_that_can_be_quantised(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    engine = Engine(write_policy(tiny_model("llama", hidden_size=256, intermediate_size=256), tmp_path))
    assert not any(weight.is_mkldnn for weight in engine.model.parameters())
