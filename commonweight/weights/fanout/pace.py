"""How long a transfer usually takes, so that "late" means the same on a slow line as on a fast one."""

from collections import deque
from statistics import median_low

_FIRST_GUESS_S = 1.0
_SAMPLES = 15
_LATE_FACTOR = 3
_MIN_LATE_S, _MAX_LATE_S = 1.0, 90.0


class Pace:
    def __init__(self) -> None:
        self.usual_s = _FIRST_GUESS_S
        self._samples = deque([_FIRST_GUESS_S], maxlen=_SAMPLES)

    def add(self, seconds: float) -> None:
        self._samples.append(seconds)
        self.usual_s = median_low(self._samples)

    @property
    def late_s(self) -> float:
        return min(max(_LATE_FACTOR * self.usual_s, _MIN_LATE_S), _MAX_LATE_S)
