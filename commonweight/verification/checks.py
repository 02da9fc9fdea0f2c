"""Checks a result's shape, and then its replay against thresholds.

Whatever a node sends gets a finding, never an exception. A token's gap is the distance between the log-probability that
the node sent in its fingerprint and the replay's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from commonweight.protocol.messages import Check, Lease, Outcome, Result, Turn
from commonweight.protocol.thresholds import Thresholds
from commonweight.protocol.tokens import fingerprint, fingerprint_nats, unpack_tokens
from commonweight.verification.client import Replay
from commonweight.verification.sequential import ScoreUpdate, score_updates

_TOKENS_PER_OUTLIER = 1024  # a long result has more chances of an outlier
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Finding:
    """The outcome of checking a result, and what it rests on.

    `margins` holds a little-endian float32 for each token. `updates` are for the sequential test, and are empty unless
    the whole result was replayed.
    """

    outcome: Outcome
    reason: str
    checks: list[Check] = field(default_factory=list)
    margins: bytes | None = None
    replays: Sequence[Replay] = ()
    updates: Sequence[ScoreUpdate] = ()


def check_shape(lease: Lease, result: Result, vocab_size: int) -> Finding | None:
    """Return a rejection if the result does not fit its lease, or None if it can be replayed."""
    if len(result.turns) != len(lease.turns):
        return _shape_rejection("missing or extra turns", abs(len(result.turns) - len(lease.turns)))
    if count := sum(len(t.tokens) % 4 != 0 or len(t.tokens) != 2 * len(t.fingerprint) for t in result.turns):
        return _shape_rejection("turns whose fingerprint does not fit their tokens", count)
    if count := int((_all_tokens(result) >= vocab_size).sum()):
        return _shape_rejection("token ids outside the vocabulary", count)
    sampled = [unpack_tokens(turn.tokens) for turn in result.turns]
    if count := sum(not _ends_at_stop_or_cap(turn, tokens) for turn, tokens in zip(lease.turns, sampled, strict=True)):
        return _shape_rejection("turns that don't end at their first stop id or their cap", count)
    return None


def check_replay(result: Result, replays: Sequence[Replay], thresholds: Thresholds) -> Finding:
    """Return what a result's replay shows by itself. `Standings.assess` adds the node's history."""
    margins_T = np.fromiter(chain.from_iterable(replay.margins for replay in replays), np.float64)
    logprobs_T = np.fromiter(chain.from_iterable(replay.raw_logprobs for replay in replays), np.float64)
    sizes = [(4 * len(replay.margins), 2 * len(replay.margins)) for replay in replays]
    if not len(margins_T) or sizes != [(len(turn.tokens), len(turn.fingerprint)) for turn in result.turns]:
        return Finding(Outcome.UNCHECKED, "the replay does not fit the result")
    tokens_T = _all_tokens(result)
    claimed_T = fingerprint_nats(b"".join(turn.fingerprint for turn in result.turns))
    gaps_T = np.abs(claimed_T - fingerprint_nats(fingerprint(logprobs_T))).astype(np.float64)

    # Where our own replay broke down, nothing counts against the node.
    unknown_T = np.isnan(margins_T) | np.isnan(logprobs_T)
    margins_T = np.where(unknown_T, 0, margins_T).clip(0, _LARGEST_FLOAT32)
    gaps_T = np.where(unknown_T, 0, gaps_T)

    tolerated = thresholds.outliers_to_reject - 1 + len(margins_T) // _TOKENS_PER_OUTLIER
    margin = Check("largest margin", float(margins_T.max()), thresholds.margin)
    gap = Check("largest fingerprint gap", float(gaps_T.max()), thresholds.fingerprint_gap)
    forged = Check("tokens with a blatant margin", int((margins_T > thresholds.blatant_margin).sum()), tolerated)
    # Turns that begin alike repeat one rounding error, so each token id counts once.
    mismatched = Check("tokens with a blatant gap", len(set(tokens_T[gaps_T > thresholds.blatant_gap])), tolerated)

    faults = []
    if not margin.passed:
        faults.append(
            f"{(margins_T > margin.threshold).sum()} of {len(margins_T)} tokens are not what the lease's seed and "
            f"policy give (margins up to {margin.value:.3g}, where rounding explains {margin.threshold:g})"
        )
    if not gap.passed:
        faults.append(
            f"{(gaps_T > gap.threshold).sum()} of {len(gaps_T)} log-probabilities are not the policy's "
            f"(off by up to {gap.value:.3g}, where rounding explains {gap.threshold:g})"
        )

    if faults and not (forged.passed and mismatched.passed):
        outcome, reason = Outcome.REJECTED, "; ".join(faults)
    elif unknown_T.any():
        outcome, reason = Outcome.UNCHECKED, "the verifier's own replay gave NaN"
    elif faults:
        outcome, reason = Outcome.DOUBTFUL, "; ".join(faults)
    else:
        outcome, reason = Outcome.ACCEPTED, f"all {len(margins_T)} tokens follow from the lease's seed and policy"
    updates = () if outcome is Outcome.UNCHECKED else score_updates(margins_T, gaps_T, thresholds)
    checks = [margin, forged, gap, mismatched]
    return Finding(outcome, reason, checks, margins_T.astype("<f4").tobytes(), replays, updates)


def _all_tokens(result: Result) -> NDArray[np.uint32]:
    return np.frombuffer(b"".join(turn.tokens for turn in result.turns), "<u4")


def _ends_at_stop_or_cap(turn: Turn, tokens: list[int]) -> bool:
    first_stop = min((tokens.index(stop) + 1 for stop in turn.stop if stop in tokens), default=turn.max_tokens)
    return len(tokens) == min(first_stop, turn.max_tokens)


def _shape_rejection(fault: str, count: int) -> Finding:
    return Finding(Outcome.REJECTED, f"{fault}: {count}", [Check(fault, count, 0)])
