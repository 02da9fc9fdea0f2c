"""The tightest thresholds of each precision, which leave room for hardware that a calibration did not see."""

from typing import NamedTuple

from commonweight.protocol.precision import Precision
from commonweight.protocol.thresholds import MAX_NATS, MIN_NATS, Thresholds

_BLATANT = 4  # times an outlier's threshold
_CLIP = 1 / 4


class Room(NamedTuple):
    """What honest rounding may do, in nats: to one token, and on average."""

    margin: float
    gap: float
    mean_margin: float
    mean_gap: float

    def at(self, temperature: float) -> "Room":
        """A low temperature magnifies errors in logits."""
        scale = max(1, 1 / temperature)
        return self._replace(margin=self.margin * scale, mean_margin=self.mean_margin * scale)

    def thresholds(self) -> Thresholds:
        return Thresholds(
            margin=_tidy(self.margin),
            fingerprint_gap=_tidy(self.gap),
            outliers_to_reject=3,
            blatant_margin=_tidy(self.margin * _BLATANT),
            blatant_gap=_tidy(self.gap * _BLATANT),
            margin_clip=_tidy(self.margin * _CLIP),
            gap_clip=_tidy(self.gap * _CLIP),
            mean_margin=_tidy(self.mean_margin),
            mean_gap=_tidy(self.mean_gap),
        )


FLOORS: dict[Precision, Room] = {
    "float32": Room(margin=0.001, gap=0.005, mean_margin=2.5e-7, mean_gap=0.0002),
    "float16": Room(margin=0.08, gap=0.16, mean_margin=3e-5, mean_gap=0.007),
    "bfloat16": Room(margin=0.64, gap=1.28, mean_margin=0.002, mean_gap=0.056),
}


def _tidy(nats: float) -> float:
    return min(max(float(f"{nats:.2g}"), MIN_NATS), MAX_NATS)
