"""What a node is doing, and how that is going. Its session reports here, and `status`, the log and the view follow."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

from commonweight.protocol.messages import Offer
from commonweight.rollout.interface import EngineInfo

_LOG_AFTER_S = {"waiting": 2.0, "idle": 60.0}
_SPEED_WINDOW_S = 10.0

log = logging.getLogger(__name__)


class Activity:
    def __init__(self, name: str = "", clock: Callable[[], float] = time.monotonic) -> None:
        self.name = name
        self.state, self.waiting_for = "starting", "the network"
        self.model = ""
        self.engine: EngineInfo | None = None
        self.step = self.steps = 0
        self.warning = ""
        self.tokens = 0
        self.tokens_per_second = 0.0
        self.on_report: Callable[[str, str], None] = lambda state, waiting_for: None
        self._clock = clock
        self.since = clock()
        self._log_at = math.inf
        self._counts: deque[tuple[float, int]] = deque()

    def report(self, state: str, waiting_for: str) -> None:
        """What the node is waiting for is logged once that has lasted."""
        if (state, waiting_for) != (self.state, self.waiting_for):
            self.state, self.waiting_for, self.since = state, waiting_for, self._clock()
            self.on_report(state, waiting_for)
            self._log_at = self.since + _LOG_AFTER_S.get(state, math.inf)
        if self._clock() >= self._log_at:
            self._log_at = math.inf
            log.info("Waiting for %s", waiting_for)

    def note_offer(self, offer: Offer) -> None:
        if offer.warning and offer.warning != self.warning:
            log.warning("The coordinator says: %s", offer.warning)
        self.step, self.steps, self.warning = offer.step, offer.steps, offer.warning

    def note_tokens(self, count: int) -> None:
        if count and not self.tokens:
            log.info("Generating turns")
        self.tokens += count

    def measure_speed(self) -> None:
        """Over the last few seconds, idle ones included. Call it at least once a second."""
        now, counts = self._clock(), self._counts
        counts.append((now, self.tokens))
        while len(counts) > 2 and now - counts[1][0] >= _SPEED_WINDOW_S:
            counts.popleft()
        then, tokens = counts[0]
        self.tokens_per_second = (self.tokens - tokens) / (now - then) if now > then else 0.0
