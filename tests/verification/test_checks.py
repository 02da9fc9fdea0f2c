import math

import msgspec
import numpy as np
import pytest
from msgspec.structs import asdict

from commonweight.protocol.ids import Identity, content_id
from commonweight.protocol.limits import MAX_TURN_TOKENS
from commonweight.protocol.messages import Context, Cut, Lease, Outcome, Result, Turn, TurnResult
from commonweight.protocol.thresholds import EXACT_TOKENS, Thresholds
from commonweight.protocol.tokens import fingerprint, pack_tokens
from commonweight.verification.checks import check_replay, check_shape
from commonweight.verification.client import Draw, Replay
from commonweight.verification.tolerances import THRESHOLDS

CID = content_id(b"")
STOP, DRAWN = 9, 1_000_000
every_precision = pytest.mark.parametrize("thresholds", THRESHOLDS.values(), ids=THRESHOLDS)


def finding(thresholds, margins, claimed=None, true=None, tokens=None):
    true = true or [-1.0] * len(margins)
    draws = {index: Draw(DRAWN, -2.0) for index, margin in enumerate(margins) if margin > 0}
    turn = TurnResult(pack_tokens(tokens or range(len(margins))), fingerprint(claimed or true))
    return check_replay(Result(CID, [turn]), [Replay(margins, true, true, draws)], thresholds)


def shape(*turns):
    lease = Lease(
        0, Identity.generate().peer_id, CID, CID, 0, 1.0, 1, [Context(None, bytes(4))], [Turn(0, bytes(32), 3, [STOP])]
    )
    return check_shape(lease, Result(CID, list(turns)), vocab_size=10)


def turn_of(*tokens):
    return TurnResult(pack_tokens(tokens), bytes(2 * len(tokens)))


def test_a_turn_may_end_at_a_stop_id_or_its_cap():
    assert shape(turn_of(STOP)) is shape(turn_of(1, 2, 3)) is shape(turn_of(1, 2, STOP)) is None


@pytest.mark.parametrize(
    ("turns", "fault"),
    [
        ([], "missing or extra"),
        ([turn_of(STOP)] * 2, "missing or extra"),
        ([TurnResult(pack_tokens([STOP]), b"")], "fingerprint"),
        ([TurnResult(b"12", b"1")], "fingerprint"),
        ([turn_of(10, STOP)], "vocabulary"),
        *(([turn_of(*tokens)], "don't end") for tokens in ([], [1, 2], [STOP, 1, 2], [1, 2, 3, 4])),
    ],
)
def test_a_misshapen_result_is_rejected(turns, fault):
    found = shape(*turns)
    assert found.outcome is Outcome.REJECTED and fault in found.reason and not found.checks[0].passed


@every_precision
@pytest.mark.parametrize("length", [1, MAX_TURN_TOKENS])
def test_the_shortest_and_the_longest_turn_are_accepted(thresholds, length):
    found = finding(thresholds, [0.0] * length)
    assert found.outcome is Outcome.ACCEPTED and all(check.passed for check in found.checks)


@every_precision
@pytest.mark.parametrize("margin", [5.0, 1e300, math.inf])
def test_one_outlier_only_cuts_its_turn_and_its_check_is_named(thresholds, margin):
    found = finding(thresholds, [margin])
    [failed] = [check for check in found.checks if not check.passed]
    assert (found.outcome, failed.name, failed.threshold) == (Outcome.ACCEPTED, "largest margin", thresholds.margin)
    assert (found.cuts, found.spoiled, found.credit) == ([Cut(0, 0, DRAWN)], {0}, 0)
    assert math.isfinite(failed.value) and np.isfinite(found.updates).all()


@every_precision
@pytest.mark.parametrize("length", [1, EXACT_TOKENS, 16_000])
def test_the_end_of_any_turn_is_the_verifiers_to_call(thresholds, length):
    for after in {0, min(length, EXACT_TOKENS) - 1}:
        found = finding(thresholds, [0.0] * (length - after - 1) + [1e-7] + [0.0] * after)
        assert (found.cuts, found.spoiled) == ([Cut(0, length - after - 1, DRAWN)], set())
        assert found.credit == length - after - 1


def test_the_tolerance_grows_with_what_a_cut_would_waste():
    thresholds = THRESHOLDS["float16"]
    tolerances = thresholds.tolerances(16_000)
    assert (np.diff(tolerances) <= 0).all() and 0 < tolerances[-200] < tolerances[0] < thresholds.margin
    tie = [float(tolerances[-200]) * 1.01]
    assert not finding(thresholds, tie + [0.0] * 15_999).cuts
    found = finding(thresholds, tie + [0.0] * 15_799 + tie + [0.0] * 99 + tie + [0.0] * 99)
    assert (found.cuts, found.spoiled) == ([Cut(0, 15_800, DRAWN)], set())


def test_padding_a_turn_in_place_of_its_stop_id_earns_no_tolerance():
    thresholds = THRESHOLDS["float16"]
    flip, padding = [1e-4 + float(thresholds.tolerances(61)[0])], [5.0] + [0.0] * 5000
    assert not finding(thresholds, flip + [0.0] * 5060).cuts
    assert finding(thresholds, flip + [0.0] * 59 + padding).cuts == [Cut(0, 0, DRAWN)]


def test_only_a_blatant_gap_throws_a_long_rest_away():
    def cuts(gap, after):
        return finding(thresholds, [0.0] * (1 + after), claimed=[-1 - gap] + [-1.0] * after).cuts

    thresholds = THRESHOLDS["float16"]
    assert cuts(2 * thresholds.fingerprint_gap, 1000) and cuts(2 * thresholds.blatant_gap, 16_000)
    assert not cuts(2 * thresholds.fingerprint_gap, 16_000)


def test_the_tokens_before_a_cut_are_exact_too():
    thresholds, flip, apart = THRESHOLDS["float16"], [1e-4], [0.0] * (EXACT_TOKENS - 2)
    margins = flip + [0.0] + apart + flip + apart + flip + apart + [0.99 * thresholds.margin] + [0.0] * 500
    assert finding(thresholds, margins).cuts == [Cut(0, EXACT_TOKENS, DRAWN)]


def test_a_cut_that_throws_most_of_a_long_turn_away_spoils_it():
    thresholds = THRESHOLDS["float16"]
    assert finding(thresholds, [0.0] * 50 + [0.99 * thresholds.margin] + [0.0] * 100).spoiled == {0}
    assert finding(thresholds, [0.0] * 100 + [0.99 * thresholds.margin] + [0.0] * 50).spoiled == set()


@every_precision
def test_only_blatant_outliers_reject(thresholds):
    assert finding(thresholds, [2 * thresholds.margin] * 50).outcome is Outcome.ACCEPTED
    assert finding(thresholds, [0.0] * 500 + [5.0] * 3).outcome is Outcome.REJECTED
    assert finding(thresholds, [0.0] * 3, claimed=[-9.0] * 3).outcome is Outcome.REJECTED


@every_precision
def test_one_error_that_a_group_repeats_is_one_outlier(thresholds):
    assert finding(thresholds, [0.0] * 8, claimed=[-9.0] * 8, tokens=[7] * 8).cuts == [Cut(0, 0, 7)]


@every_precision
@pytest.mark.parametrize("claimed", [math.nan, -math.inf, math.inf])
def test_a_fingerprint_that_is_not_finite_is_an_outlier(thresholds, claimed):
    assert finding(thresholds, [0.0], claimed=[claimed], true=[-8.0]).spoiled == {0}


@every_precision
def test_our_own_failure_is_no_evidence_against_the_node(thresholds):
    for found in (
        finding(thresholds, [math.nan, 0.0]),
        finding(thresholds, [0.0], true=[math.nan]),
        finding(thresholds, []),
        check_replay(Result(CID, [turn_of(1)]), [], thresholds),
        check_replay(Result(CID, [turn_of(1)]), [Replay([0.0] * 2, [0.0] * 2, [0.0] * 2)], thresholds),
    ):
        assert (found.outcome, found.updates) == (Outcome.UNCHECKED, ())


@pytest.mark.parametrize("name", Thresholds.__struct_fields__)
@pytest.mark.parametrize("value", [0, -1, 10**9, math.nan, math.inf])
def test_every_threshold_is_bounded(name, value):
    with pytest.raises(msgspec.ValidationError, match=name):
        msgspec.msgpack.decode(msgspec.msgpack.encode(asdict(THRESHOLDS["float16"]) | {name: value}), type=Thresholds)
