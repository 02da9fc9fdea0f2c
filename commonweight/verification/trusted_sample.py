"""Recent replays of trusted nodes' results, which show what real hardware does on the run's real contexts."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from commonweight.verification.tolerances import FLIP_HEADROOM, GAP_SPREADS, MEAN_HEADROOM, Tolerances

_RESULTS = 256
_ENOUGH_RESULTS = 8
_ENOUGH_TOKENS = 16_384
_ENOUGH_FLIPS = 100  # which give their rate and their scale to a tenth

_MOST_LOOSENING = 2
# A result's mean gap, over the one that the terms allow. Below, it was computed in a higher precision than theirs.
# Above, its machine is broken.
_TELLING_GAPS = (1 / 20, 2 * _MOST_LOOSENING)


class _Sums(NamedTuple):
    tokens: float
    flips: float
    margins: float
    gaps: float
    squared_gaps: float


class TrustedSample:
    """Loosens the tolerances that the verifier measured, up to twofold, and never tightens them."""

    def __init__(self) -> None:
        self._results: deque[_Sums] = deque(maxlen=_RESULTS)

    def add(self, margins_T: NDArray[np.float64], gaps_T: NDArray[np.float64], measured: Tolerances) -> None:
        """Take in one result, unless it says nothing of an honest node in the terms' precision."""
        least, most = (measured.mean_gap * share for share in _TELLING_GAPS)
        if not len(gaps_T) or np.isnan(margins_T).any() or not least <= gaps_T.mean() <= most:
            return
        margins_T, gaps_T = margins_T.clip(0, measured.margin), gaps_T.clip(0, measured.gap)
        sums = (float(each_T.sum()) for each_T in (margins_T > 0, margins_T, gaps_T, np.square(gaps_T)))
        self._results.append(_Sums(len(gaps_T), *sums))

    def loosen(self, measured: Tolerances) -> Tolerances:
        """Return `measured`, raised where the sample is large enough and calls for more."""
        if len(self._results) < _ENOUGH_RESULTS:
            return measured
        total = _Sums(*map(sum, zip(*self._results, strict=True)))
        if total.tokens < _ENOUGH_TOKENS:
            return measured
        gap = GAP_SPREADS * (total.squared_gaps / total.tokens) ** 0.5
        seen = measured._replace(
            margin=measured.margin * gap / measured.gap, gap=gap, mean_gap=MEAN_HEADROOM * total.gaps / total.tokens
        )
        if total.flips >= _ENOUGH_FLIPS:
            seen = seen._replace(
                mean_margin=MEAN_HEADROOM * total.margins / total.tokens,
                flip_rate=total.flips / total.tokens,
                flip_margin=FLIP_HEADROOM * total.margins / total.flips,
            )
        return Tolerances(*map(min, Tolerances.loosest(seen, measured), measured.times(_MOST_LOOSENING)))
