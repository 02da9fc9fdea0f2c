"""Typed calls to a verifier's process, and what a replay finds. Importing this does not import torch."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from commonweight.errors import ProtocolError
from commonweight.model.config import PolicyFiles
from commonweight.model.worker import PolicyWorker
from commonweight.protocol.precision import Arithmetic, Precision
from commonweight.protocol.reviews import FOUND
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.interface import SampledTurn, TurnRequest


class Draw(Struct, frozen=True, array_like=True):
    """The token that the verifier itself draws at a position, and its log-probability at the sampling temperature."""

    token: int
    logprob: float


class Replay(Struct, frozen=True):
    """What the verifier found for each token of a turn. A value is NaN where the model's own output was.

    `margins` say how far each token was from winning under the sampling rule. `logprobs` are at the sampling
    temperature, for the loss; `raw_logprobs` are at temperature 1, for the fingerprint. `draws` has the winner for
    each index in the turn whose margin is above 0.
    """

    margins: list[float]
    logprobs: list[float]
    raw_logprobs: list[float]
    draws: dict[int, Draw] = {}

    @classmethod
    def of_records(cls, found_N: NDArray[np.void]) -> "Replay":
        """Build a replay from a `FOUND` record for each token."""
        lost = np.flatnonzero(found_N["margin"] > 0)
        draws = map(Draw, found_N["drawn"][lost].tolist(), found_N["drawn_logprob"][lost].tolist())
        margins, logprobs, raw_logprobs = (found_N[name].tolist() for name in ("margin", "logprob", "raw_logprob"))
        return cls(margins, logprobs, raw_logprobs, dict(zip(lost.tolist(), draws, strict=True)))

    def pack(self) -> bytes:
        """Return a `FOUND` record for each token."""
        found_N = np.zeros(len(self.margins), FOUND)
        found_N["margin"], found_N["logprob"], found_N["raw_logprob"] = self.margins, self.logprobs, self.raw_logprobs
        found_N["drawn"][list(self.draws)] = [draw.token for draw in self.draws.values()]
        found_N["drawn_logprob"][list(self.draws)] = [draw.logprob for draw in self.draws.values()]
        return found_N.tobytes()


def unpack_replays(packed: bytes, lengths: list[int], vocab_size: int) -> list[Replay]:
    """Return the replays of turns of these `lengths`. Raises `ProtocolError` unless they fit those and the model."""
    if len(packed) != sum(lengths) * FOUND.itemsize:
        raise ProtocolError("It does not have one record for each token.")
    found_N = np.frombuffer(packed, FOUND)
    if (found_N["drawn"] >= vocab_size).any():
        raise ProtocolError("It draws a token outside the vocabulary.")
    return [Replay.of_records(turn_N) for turn_N in np.split(found_N, np.cumsum(lengths)[:-1])]


class VerifierClient(PolicyWorker):
    """Runs a `Replayer` in its own process. Each call loads `policy` if need be, and survives a crash."""

    def __init__(
        self, arithmetic: Arithmetic, devices: str, threads: int | None, cache_bytes: int | None = None
    ) -> None:
        target = "commonweight.verification.replay:Replayer"
        super().__init__("verifier", target, arithmetic, devices, threads, cache_bytes)

    async def replay(
        self, policy: PolicyFiles, requests: list[TurnRequest], tokens: list[list[int]], cached: bool = False
    ) -> list[Replay]:
        """Score each request's `tokens`. If `cached`, what such calls on `policy` have read is not read again."""
        return await self.call_on(policy, "replay", requests, tokens, cached, returns=list[Replay])

    async def calibrate(self, policy: PolicyFiles, requests: list[TurnRequest], precision: Precision) -> Thresholds:
        """Measure thresholds for nodes that compute in `precision`. Raises `UsageError` if the model overflows."""
        return await self.call_on(policy, "calibrate", requests, precision, returns=Thresholds)

    async def probe(self, policy: PolicyFiles, requests: list[TurnRequest]) -> list[SampledTurn]:
        """Sample the first tokens of each turn in float32, for nodes to test their engines against."""
        return await self.call_on(policy, "probe", requests, returns=list[SampledTurn])

    async def checksum(self, policy: PolicyFiles) -> bytes:
        """Return a checksum of the weights as they are in memory."""
        return await self.call_on(policy, "checksum", returns=bytes)
