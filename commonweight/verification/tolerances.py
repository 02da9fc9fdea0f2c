"""What honest rounding may cause in each precision, and the thresholds that follow from it."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from commonweight.protocol.precision import Precision
from commonweight.protocol.thresholds import MAX_NATS, MIN_NATS, Thresholds, Ties

# Multiples of the root mean square error of a log-probability, whose tail is far heavier than a normal one.
MARGIN_SPREADS = 16
GAP_SPREADS = 32
MEAN_HEADROOM = 2
FLIP_HEADROOM = 1.1  # of `flip_margin` over the mean margin of a flip, as the largest are more than exponential

_BLATANT = 4  # times an outlier's threshold
_CLIP = 1 / 4  # likewise
_WASTE = 0.035  # the share of an honest node's tokens that cuts are meant to throw away


class Tolerances(NamedTuple):
    """The margins and gaps that honest rounding may cause, in nats: at one token, and on average.

    `flip_rate` is the share of tokens whose margin is above 0, and `flip_margin` the scale of those margins.
    """

    margin: float
    gap: float
    mean_margin: float
    mean_gap: float
    flip_rate: float
    flip_margin: float

    @classmethod
    def of(cls, thresholds: Thresholds) -> "Tolerances":
        """Return the tolerances that gave `thresholds`, which must have `ties`."""
        assert thresholds.ties
        bans = thresholds.margin, thresholds.fingerprint_gap, thresholds.mean_margin, thresholds.mean_gap
        return cls(*bans, flip_rate=_WASTE / thresholds.ties.tokens, flip_margin=thresholds.ties.scale)

    @classmethod
    def loosest(cls, *tolerances: "Tolerances") -> "Tolerances":
        return cls(*map(max, zip(*tolerances, strict=True)))

    @classmethod
    def for_turns(cls, turns: Sequence["Tolerances"]) -> "Tolerances":
        """Combine what several turns call for. A ban must allow for the worst, but a cut only costs a few tokens."""
        return cls.loosest(*turns)._replace(
            flip_rate=median(turn.flip_rate for turn in turns), flip_margin=median(turn.flip_margin for turn in turns)
        )

    def times(self, factor: float) -> "Tolerances":
        """Return the tolerances for errors `factor` times as large. Flips are then that much commoner, and larger."""
        return Tolerances(*(factor * each for each in self))._replace(mean_margin=factor**2 * self.mean_margin)

    def at(self, temperature: float) -> "Tolerances":
        """Return the tolerances at `temperature`. Below 1 it magnifies errors in logits, and so margins.

        It makes near-ties rarer by as much, so flips are no commoner.
        """
        scale = max(1, 1 / temperature)
        return self._replace(
            margin=self.margin * scale, mean_margin=self.mean_margin * scale, flip_margin=self.flip_margin * scale
        )

    def thresholds(self) -> Thresholds:
        """Derive the full set of thresholds that the terms carry."""
        margin, gap = _rounded(self.margin), _rounded(self.gap)
        return Thresholds(
            margin=margin,
            fingerprint_gap=gap,
            outliers_to_reject=3,
            blatant_margin=_rounded(margin * _BLATANT),
            blatant_gap=_rounded(gap * _BLATANT),
            margin_clip=_rounded(margin * _CLIP),
            gap_clip=_rounded(gap * _CLIP),
            mean_margin=_rounded(self.mean_margin),
            mean_gap=_rounded(self.mean_gap),
            ties=Ties(scale=_rounded(self.flip_margin), tokens=_rounded(_WASTE / self.flip_rate)),
        )


# The tightest tolerances of each precision, which allow for hardware that a calibration did not see. Those for
# flips are low, since they guard against waste and not against a ban.
FLOORS: dict[Precision, Tolerances] = {
    "float32": Tolerances(
        margin=0.001, gap=0.005, mean_margin=2.5e-7, mean_gap=0.0002, flip_rate=2e-5, flip_margin=1e-4
    ),
    "float16": Tolerances(margin=0.08, gap=0.16, mean_margin=3e-5, mean_gap=0.007, flip_rate=0.0005, flip_margin=0.002),
    "bfloat16": Tolerances(
        margin=0.64, gap=1.28, mean_margin=0.002, mean_gap=0.056, flip_rate=0.004, flip_margin=0.016
    ),
}


def _rounded(nats: float) -> float:
    """Round to two digits, within the range that the protocol allows."""
    return min(max(float(f"{nats:.2g}"), MIN_NATS), MAX_NATS)


# For a run that has not calibrated yet.
THRESHOLDS: dict[Precision, Thresholds] = {precision: floor.thresholds() for precision, floor in FLOORS.items()}
