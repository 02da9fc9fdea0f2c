import math
from collections import defaultdict

import msgspec
import numpy as np
import pytest

from commonweight.protocol.ids import content_id
from commonweight.protocol.limits import MAX_OFFER_TURNS
from commonweight.protocol.messages import Outcome, Result, TurnResult
from commonweight.protocol.tokens import fingerprint, pack_tokens
from commonweight.verification.checks import Finding, check_replay
from commonweight.verification.client import Draw, Replay
from commonweight.verification.sequential import score_updates
from commonweight.verification.standing import (
    FEWEST_TURNS,
    NEWCOMER_TURNS,
    PROBATION_TOKENS,
    Standing,
    Standings,
)
from commonweight.verification.tolerances import THRESHOLDS

TERMS = THRESHOLDS["float16"]
ACCEPTED, DOUBTFUL, REJECTED = Outcome.ACCEPTED, Outcome.DOUBTFUL, Outcome.REJECTED


def finding(margins, gap=0.0):
    true = [-1.0] * len(margins)
    turn = TurnResult(pack_tokens(range(len(margins))), fingerprint(np.subtract(true, gap)))
    return check_replay(
        Result(content_id(b""), [turn]), [Replay(margins, true, true, defaultdict(lambda: Draw(0, 0.0)))], TERMS
    )


CLEAN = finding([0.0] * PROBATION_TOKENS)
DRIFTING = finding([TERMS.margin / 2] * 64)
BLATANT = finding([9.0] * 8)


def send(standings, node, *findings):
    outcomes = []
    for each in findings:
        assessed = standings.assess(node, each)
        standings.record(node, assessed, 8)
        outcomes.append(assessed.outcome)
    return outcomes


def established(*nodes):
    standings = Standings({})
    for node in nodes:
        send(standings, node, CLEAN, CLEAN)
    return standings


@pytest.mark.parametrize("bad", [DRIFTING, finding([0.0] * 64, gap=TERMS.fingerprint_gap / 2)])
@pytest.mark.parametrize("good_results", [0, 200])
def test_drift_bans_on_the_third_result_however_good_the_past(bad, good_results):
    standings = Standings({})
    send(standings, "a", *[CLEAN] * good_results)
    assert send(standings, "a", bad, bad, bad) == [ACCEPTED, DOUBTFUL, REJECTED]
    assert "suspicion 30" in standings.bans["a"] and standings.quota("a") == 0


def test_one_forged_token_in_each_result_adds_up():
    assert send(Standings({}), "a", *[finding([9.0] + [0.0] * 63)] * 6) == [*[ACCEPTED] * 2, *[DOUBTFUL] * 3, REJECTED]


def test_a_suspect_is_not_accepted_until_it_has_recovered():
    standings = Standings({})
    send(standings, "a", DRIFTING, DRIFTING)
    assert send(standings, "a", finding([0.0]), *[CLEAN] * 12)[::12] == [DOUBTFUL, ACCEPTED]


def test_assessing_records_nothing():
    standings = Standings({})
    assert standings.assess("a", BLATANT).outcome is REJECTED
    assert standings.of("a") == Standing() and not standings.bans


def test_honest_scores_obey_their_bound_in_the_worst_case():
    """All or nothing, at the very mean that the terms allow, is the distribution that comes closest to it."""
    rng = np.random.default_rng(0)
    margins_NT = (rng.random((1000, 2000)) < TERMS.mean_margin / TERMS.margin_clip) * TERMS.margin_clip
    gaps_NT = (rng.random((1000, 2000)) < TERMS.mean_gap / TERMS.gap_clip) * TERMS.gap_clip
    scores_NK = np.array([score_updates(*pair, TERMS) for pair in zip(margins_NT, gaps_NT, strict=True)])[..., 1]
    assert all(((scores_NK > score).mean(0) <= math.exp(-score)).all() for score in (1, 2, 3))


def test_bans_pause_while_most_established_nodes_drift():
    standings = established("a", "b", "c")
    for _ in range(4):
        outcomes = send(standings, "a", DRIFTING) + send(standings, "b", DRIFTING)
    assert standings.paused and outcomes == [DOUBTFUL] * 2 and not standings.bans
    assert "paused" in standings.assess("c", BLATANT).reason
    assert send(standings, "d", Finding(REJECTED, "misshapen")) == [REJECTED]

    assert set(standings.clear_suspicion()) == {"a", "b"}
    assert not standings.paused and send(standings, "a", CLEAN, BLATANT) == [ACCEPTED, REJECTED]


@pytest.mark.parametrize(("honest", "drifting"), [("", "a"), ("cd", "ab")])
def test_a_lone_node_a_minority_and_newcomers_cannot_pause_bans(honest, drifting):
    standings = established(*honest, *drifting)
    for _ in range(3):
        for node in drifting + "vwxyz":
            send(standings, node, DRIFTING)
    assert set(standings.bans) == set(drifting + "vwxyz")


def test_quotas_grow_with_accepted_work_and_halve_when_it_comes_to_nothing():
    standings = Standings({})
    assert standings.record("a", CLEAN, 48).quota == NEWCOMER_TURNS + 48
    outcomes = [Outcome.UNCHECKED, Outcome.LATE, Outcome.LOST, DOUBTFUL, Outcome.LOST]
    assert [standings.record("a", Finding(each, ""), 8).quota for each in outcomes] == [64, 32, 16, 8, FEWEST_TURNS]
    assert standings.record("a", CLEAN, 10**6).quota == MAX_OFFER_TURNS


def test_only_accepted_tokens_end_probation():
    standings = Standings({})
    assert standings.record("a", finding([9.0] + [0.0] * PROBATION_TOKENS), 1).on_probation
    assert not standings.record("a", CLEAN, 1).on_probation


def test_suspicion_and_bans_survive_a_restart():
    before = Standings({})
    send(before, "a", DRIFTING, DRIFTING)
    stored = msgspec.msgpack.encode({"a": before.of("a"), "b": before.ban("b", "by the operator")})
    after = Standings(msgspec.msgpack.decode(stored, type=dict[str, Standing]))
    assert after.bans == {"b": "by the operator"} and send(after, "a", DRIFTING) == [REJECTED]


def test_an_unbanned_node_starts_again_as_a_newcomer():
    standings = established("a", "b")
    send(standings, "a", BLATANT)
    assert standings.unban("a") == Standing() and not standings.bans
    assert not standings.unban("b").on_probation


def test_banned_nodes_have_no_say_in_a_pause_and_it_shields_no_newcomer():
    standings = established("a", "b", "c")
    for _ in range(2):
        send(standings, "a", DRIFTING), send(standings, "b", DRIFTING)
    assert standings.paused and send(standings, "newcomer", BLATANT) == [REJECTED]
    standings.ban("a", "by hand"), standings.ban("b", "by hand")
    assert not standings.paused
