"""What a result must pass, cheapest first. Whatever a node sends gets a finding, never an exception."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from commonweight.protocol.messages import Check, Lease, Outcome, Result, Turn
from commonweight.protocol.precision import Precision
from commonweight.protocol.thresholds import Thresholds
from commonweight.protocol.tokens import fingerprint, fingerprint_nats, unpack_tokens
from commonweight.verification.interface import Replay

# Each margin lies well above the largest that honest rounding in that precision was seen to cause.
THRESHOLDS: dict[Precision, Thresholds] = {
    "float32": Thresholds(margin=0.001, fingerprint_gap=0.005, outliers_to_reject=3),
    "float16": Thresholds(margin=0.25, fingerprint_gap=0.5, outliers_to_reject=3),
    "bfloat16": Thresholds(margin=2.0, fingerprint_gap=4.0, outliers_to_reject=3),
}

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    reason: str
    checks: list[Check] = field(default_factory=list)
    margins: bytes | None = None
    replays: Sequence[Replay] = ()


def check_shape(lease: Lease, result: Result, vocab_size: int) -> Finding | None:
    """A rejection, or None if the result is fit to be replayed."""
    if len(result.turns) != len(lease.turns):
        return _misshapen("missing or extra turns", abs(len(result.turns) - len(lease.turns)))
    if count := sum(len(t.tokens) % 4 != 0 or len(t.tokens) != 2 * len(t.fingerprint) for t in result.turns):
        return _misshapen("turns whose fingerprint does not fit their tokens", count)
    sampled = [unpack_tokens(turn.tokens) for turn in result.turns]
    if count := sum(token >= vocab_size for tokens in sampled for token in tokens):
        return _misshapen("token ids outside the vocabulary", count)
    if count := sum(not _ends_where_it_must(turn, tokens) for turn, tokens in zip(lease.turns, sampled, strict=True)):
        return _misshapen("turns that don't end at their first stop id or their cap", count)
    return None


def check_replay(result: Result, replays: Sequence[Replay], thresholds: Thresholds) -> Finding:
    margins_T = np.concatenate([replay.margins for replay in replays])
    logprobs_T = np.concatenate([replay.raw_logprobs for replay in replays])
    claimed_T = fingerprint_nats(b"".join(turn.fingerprint for turn in result.turns))
    gaps_T = np.abs(claimed_T - fingerprint_nats(fingerprint(logprobs_T)))

    # Where our own replay broke down, the node can't be judged.
    unknown_T = np.isnan(margins_T) | np.isnan(logprobs_T)
    margins_T = np.where(unknown_T, 0, margins_T).clip(0, _LARGEST_FLOAT32)
    gaps_T = np.where(unknown_T, 0, gaps_T)

    forged = int((margins_T > thresholds.margin).sum())
    mismatched = int((gaps_T > thresholds.fingerprint_gap).sum())
    tolerated = thresholds.outliers_to_reject - 1
    checks = [
        Check("largest margin", float(margins_T.max()), thresholds.margin),
        Check("tokens over the margin", forged, tolerated),
        Check("largest fingerprint gap", float(gaps_T.max()), thresholds.fingerprint_gap),
        Check("tokens over the fingerprint gap", mismatched, tolerated),
    ]
    faults = []
    if forged:
        faults.append(
            f"{forged} of {len(margins_T)} tokens are not what the lease's seed and policy give "
            f"(margins up to {margins_T.max():.3g}, where rounding explains {thresholds.margin:g})"
        )
    if mismatched:
        faults.append(
            f"{mismatched} of {len(gaps_T)} log-probabilities are not the policy's "
            f"(off by up to {gaps_T.max():.3g}, where rounding explains {thresholds.fingerprint_gap:g})"
        )

    if max(forged, mismatched) > tolerated:
        outcome, reason = Outcome.REJECTED, "; ".join(faults)
    elif unknown_T.any():
        outcome, reason = Outcome.UNCHECKED, "the verifier's own replay gave NaN"
    elif faults:
        outcome, reason = Outcome.DOUBTFUL, "; ".join(faults)
    else:
        outcome, reason = Outcome.ACCEPTED, f"all {len(margins_T)} tokens follow from the lease's seed and policy"
    return Finding(outcome, reason, checks, margins_T.astype("<f4").tobytes(), replays)


def _ends_where_it_must(turn: Turn, tokens: list[int]) -> bool:
    first_stop = next((index + 1 for index, token in enumerate(tokens) if token in turn.stop), turn.max_tokens)
    return len(tokens) == min(first_stop, turn.max_tokens)


def _misshapen(fault: str, count: int) -> Finding:
    return Finding(Outcome.REJECTED, f"{fault}: {count}", [Check(fault, count, 0)])
