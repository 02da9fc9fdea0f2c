from contextlib import ExitStack

import pytest

from commonweight.coordinator.speeds import EngineMeter, EngineSpeed, bottlenecks, compare, turns_to_fill
from commonweight.rollout.interface import EngineInfo, TurnRequest

ENGINE = EngineInfo("vllm", "cuda:0", "float16", max_turns=8, max_tokens=10_000)


def turn(max_tokens):
    return TurnRequest([0], bytes(32), 1.0, max_tokens, [])


@pytest.mark.parametrize(("max_tokens", "load"), [(9, 0.5), (3999, 1.0)])
def test_an_engine_is_timed_without_its_warm_up_its_pauses_or_the_last_turns_tail(max_tokens, load):
    now = [0.0]
    meter = EngineMeter(lambda: now[0])

    def advance(seconds, tokens):
        now[0] += seconds
        meter.note_tokens(tokens)

    advance(50, 2)
    for _ in range(2):
        now[0] += 100
        with meter.holding(turn(max_tokens)):
            with ExitStack() as others:
                for _ in range(3):
                    others.enter_context(meter.holding(turn(max_tokens)))
                advance(1, 30)
                advance(1, 50)
            advance(20, 1)
    assert meter.speed(ENGINE) == ("vllm", load, 40)


def test_few_long_turns_or_many_short_ones_fill_an_engine():
    assert [turns_to_fill(ENGINE, cap) for cap in (10, 4000)] == [8, 3]


def test_flat_groups_take_nodes_and_verifiers_but_not_the_trainer():
    engine = EngineSpeed("vllm", 1.0, 100)
    speeds = compare(engine, 500, 1, 400, trained_share=1.0)
    assert (speeds.nodes_per_verifier, speeds.nodes_for_trainer, speeds.verifying_cost) == (5, 4, 0.2)
    assert not list(bottlenecks(speeds, 1))
    speeds = compare(engine, 500, 1, 400, trained_share=0.25)
    assert (speeds.nodes_per_verifier, speeds.nodes_for_trainer) == (5, 16)
    [sentence] = bottlenecks(speeds, 3)
    assert "it takes 4 to keep the trainer busy, and the run has 3" in sentence
    assert not list(bottlenecks(speeds, 4))


def test_a_verifiers_cost_counts_all_its_devices():
    engine = EngineSpeed("vllm", 1.0, 100)
    assert not list(bottlenecks(compare(engine, 250, 1, None, 0), 1))
    [sentence] = bottlenecks(compare(engine, 250, 2, None, 0), 1)
    assert "costs 80% as much as generating" in sentence
