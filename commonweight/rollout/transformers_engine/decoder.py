"""What the engine asks of a running batch, whichever way it keeps its cache."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from commonweight.rollout.interface import TurnRequest


@dataclass(eq=False)
class RunningTurn:
    ticket: int
    request: TurnRequest
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        stopped = bool(self.tokens) and self.tokens[-1] in self.request.stop
        return stopped or len(self.tokens) >= self.request.max_tokens

    @property
    def context(self) -> list[int]:
        return self.request.prompt + self.tokens

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def last_token(self) -> int:
        return (self.tokens or self.request.prompt)[-1]


class Decoder(Protocol):
    """One that has raised is thrown away."""

    def add(self, turns: list[RunningTurn]) -> None: ...

    def remove(self, turn: RunningTurn) -> None: ...

    def next_logits(self) -> tuple[list[RunningTurn], Tensor]:
        """Every turn, and a row of float32 logits for each. Each must have one more token before the next call."""
