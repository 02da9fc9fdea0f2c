"""The thresholds that the terms hold a node's tokens to. docs/verification.md says how each is calibrated."""

from typing import Annotated

from msgspec import Meta, Struct

MIN_NATS, MAX_NATS = 1e-12, 1e6

Nats = Annotated[float, Meta(ge=MIN_NATS, le=MAX_NATS)]


class Thresholds(Struct, frozen=True):
    """Bounds on each token's margin and *gap*: the distance between its fingerprint and the replay's."""

    # One token over either makes its result doubtful.
    margin: Nats
    fingerprint_gap: Nats

    # This many tokens over either, and it is rejected.
    outliers_to_reject: Annotated[int, Meta(ge=2, le=1 << 20)]
    blatant_margin: Nats
    blatant_gap: Nats

    # The sequential test clips each token's values, and takes an honest node's to average at most these means.
    margin_clip: Nats
    gap_clip: Nats
    mean_margin: Nats
    mean_gap: Nats
