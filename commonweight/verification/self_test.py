"""A node's test of its own engine against the verifier's probe. Importing this does not import torch.

It runs before the node takes work, so that a bad set-up is reported to its owner and not banned.
"""

import math

import numpy as np

from commonweight.protocol.thresholds import Thresholds
from commonweight.protocol.tokens import fingerprint, fingerprint_nats
from commonweight.rollout.interface import SampledTurn

PROBE_TOKENS = 16  # the most that a reference turn has; a node's own may be longer

_MAX_SURPRISE = 9.0  # a set-up at the very limit of the terms gets this far about once in 8,000 tests


def self_test(reference: list[SampledTurn], own: list[SampledTurn], thresholds: Thresholds) -> str | None:
    """Return a message for the node's owner if its set-up would fail verification, and otherwise None.

    `reference` and `own` are the verifier's and the node's turns for the same requests.
    """
    if len(own) != len(reference):
        return f"The engine returned {len(own)} turns for {len(reference)} test requests."
    gaps: list[float] = []
    diverged = 0
    for theirs, ours in zip(reference, own, strict=True):
        # After one token differs, the rest can't be compared.
        shared = next((i for i, token in enumerate(theirs.tokens) if ours.tokens[i : i + 1] != [token]), None)
        diverged += shared is not None
        pairs = list(zip(theirs.logprobs[:shared], ours.logprobs, strict=False))
        nats_2T = fingerprint_nats(fingerprint(pairs)).reshape(-1, 2).T
        gaps += np.abs(nats_2T[0] - nats_2T[1]).tolist()

    clipped = sum(min(gap, thresholds.gap_clip) for gap in gaps)
    if _surprise(clipped / thresholds.gap_clip, len(gaps) * thresholds.mean_gap / thresholds.gap_clip) > _MAX_SURPRISE:
        return (
            f"This set-up would fail verification: its log-probabilities are off by {np.mean(gaps):.2g} on average, "
            f"where the run allows {thresholds.mean_gap:g}. Turn off quantisation, or compute in a higher precision."
        )
    # Errors of size e change about one token in 1/e, by a margin of about e.
    if _surprise(diverged, (len(gaps) + diverged) * math.sqrt(thresholds.mean_margin)) > _MAX_SURPRISE:
        return (
            f"This set-up would fail verification: {diverged} of {len(own)} test turns differ from the verifier's, "
            "which is more than rounding explains. Turn off anything that changes the engine's weights or sampling."
        )
    return None


def _surprise(total: float, expected: float) -> float:
    """Return s such that, by Chernoff's bound, values in [0, 1] reach `total` with probability at most exp(-s)."""
    return total * math.log(total / expected) - total + expected if total > expected else 0.0
