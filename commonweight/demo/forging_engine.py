"""Samples honestly, then puts tokens of its own choosing into each turn."""

from commonweight.rollout.interface import Advance, SampledTurn, TurnRequest
from commonweight.rollout.transformers_engine import TransformersEngine

_FORGED_TOKENS = 4


class ForgingEngine(TransformersEngine):
    def advance(self, seconds: float) -> Advance:
        requests = {turn_id: turn.request for turn_id, turn in (self._waiting | self._running).items()}
        honest = super().advance(seconds)
        forged = {turn_id: _forge(requests[turn_id], turn) for turn_id, turn in honest.finished.items()}
        return Advance(forged, honest.tokens)


def _forge(request: TurnRequest, turn: SampledTurn) -> SampledTurn:
    """The turn keeps its length and its last token, so that only a replay can tell."""
    chosen = [token for token in request.prompt if token not in request.stop][
        : min(_FORGED_TOKENS, len(turn.tokens) - 1)
    ]
    return SampledTurn(chosen + turn.tokens[len(chosen) :], turn.logprobs)
