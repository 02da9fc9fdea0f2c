"""What the terms hold a node's tokens to."""

from msgspec import Struct


class Thresholds(Struct, frozen=True):
    """A token is an outlier if its margin, or the gap between its fingerprint and the replay's, is over these."""

    margin: float
    fingerprint_gap: float
    outliers_to_reject: int
