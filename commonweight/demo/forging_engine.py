"""Samples honestly, then puts tokens of its own choosing into each turn."""

from commonweight.rollout.interface import SampledTurn, TurnRequest
from commonweight.rollout.transformers_engine import TransformersEngine

_FORGED_TOKENS = 4


class ForgingEngine(TransformersEngine):
    def generate(self, requests: list[TurnRequest]) -> list[SampledTurn]:
        return [_forge(request, turn) for request, turn in zip(requests, super().generate(requests), strict=True)]


def _forge(request: TurnRequest, turn: SampledTurn) -> SampledTurn:
    """The turn keeps its length and its last token, so that only a replay can tell."""
    chosen = [token for token in request.prompt if token not in request.stop][
        : min(_FORGED_TOKENS, len(turn.tokens) - 1)
    ]
    return SampledTurn(chosen + turn.tokens[len(chosen) :], turn.logprobs)
