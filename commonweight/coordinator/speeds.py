"""Times a dry run's engine and verifier, and works out how many nodes the operator's devices keep up with."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec import Struct

from commonweight.model.config import PolicyFiles
from commonweight.rollout.interface import EngineInfo, TurnRequest
from commonweight.verification.client import VerifierClient

_WARM_UP_TOKENS = 256


class Speeds(Struct, frozen=True):
    """What was measured, in sampled tokens a second, and what follows for nodes like this machine's engine.

    `engine_load` is how full the sample made the engine. `verifying_cost` is the device time of a replay over that of
    generating. The trainer's figures are None if no group had a signal.
    """

    engine: str
    engine_load: float
    engine_tokens_per_s: float
    verifier_tokens_per_s: float
    trainer_tokens_per_s: float | None
    nodes_per_verifier: float
    nodes_for_trainer: float | None
    verifying_cost: float


class EngineSpeed(NamedTuple):
    name: str
    load: float
    tokens_per_s: float


class _Advance(NamedTuple):
    turns: int
    reserved_tokens: int
    sampled_tokens: int
    seconds: float


class EngineMeter:
    """Times each advance of an engine's batch, and notes how much work the engine had then."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._since = 0.0
        self._turns = self._reserved_tokens = 0
        self._advances: list[_Advance] = []

    @contextmanager
    def holding(self, request: TurnRequest) -> Iterator[None]:
        """Count the turn as the engine's for the length of the block."""
        if not self._turns:
            self._since = self._clock()  # until now it was waiting for tools or rewards
        size = len(request.prompt) + request.max_tokens
        self._turns += 1
        self._reserved_tokens += size
        try:
            yield
        finally:
            self._turns -= 1
            self._reserved_tokens -= size

    def note_tokens(self, tokens: int) -> None:
        since, self._since = self._since, self._clock()
        if self._turns:
            self._advances.append(_Advance(self._turns, self._reserved_tokens, tokens, self._since - since))

    def speed(self, engine: EngineInfo) -> EngineSpeed:
        """Return the speed while the engine was at least half as full as it got.

        A node is kept full, so it never has a sample's long tail of last turns.
        """
        loads = [
            min(max(each.turns / engine.max_turns, each.reserved_tokens / engine.max_tokens), 1)
            for each in self._advances
        ]
        peak = max(loads)
        busy = [each for each, load in zip(self._advances, loads, strict=True) if load >= peak / 2]
        tokens_per_s = sum(each.sampled_tokens for each in busy) / sum(each.seconds for each in busy)
        return EngineSpeed(engine.name, peak, tokens_per_s)


def turns_to_fill(engine: EngineInfo, max_tokens: int) -> int:
    """Return how many turns with this cap the engine takes at once."""
    return min(engine.max_turns, math.ceil(engine.max_tokens / max_tokens))


async def time_verifier(
    verifier: VerifierClient, policy: PolicyFiles, rounds: list[list[tuple[TurnRequest, list[int]]]]
) -> float:
    """Return the tokens that it replays in a second. As in a run, each round finds the last one in its cache."""
    request, tokens = rounds[0][0]
    await verifier.replay(policy, [request], [tokens[:_WARM_UP_TOKENS]])  # this loads it, and leaves the cache empty
    started = time.perf_counter()
    for turns in rounds:
        await verifier.replay(policy, [request for request, _ in turns], [tokens for _, tokens in turns], cached=True)
    return sum(len(tokens) for turns in rounds for _, tokens in turns) / (time.perf_counter() - started)


def compare(
    engine: EngineSpeed,
    verifier_tokens_per_s: float,
    verifier_devices: int,
    trainer_tokens_per_s: float | None,
    trained_share: float,
) -> Speeds:
    """Relate the three speeds. `trained_share` of the tokens reach the trainer; the rest are in flat groups."""
    nodes_per_verifier = verifier_tokens_per_s / engine.tokens_per_s
    return Speeds(
        engine=engine.name,
        engine_load=engine.load,
        engine_tokens_per_s=engine.tokens_per_s,
        verifier_tokens_per_s=verifier_tokens_per_s,
        trainer_tokens_per_s=trainer_tokens_per_s,
        nodes_per_verifier=nodes_per_verifier,
        nodes_for_trainer=trainer_tokens_per_s and trainer_tokens_per_s / trained_share / engine.tokens_per_s,
        verifying_cost=verifier_devices / nodes_per_verifier,
    )


def bottlenecks(speeds: Speeds, verifiers: int) -> Iterator[str]:
    """Yield a sentence if the run's verifiers can't keep its trainer busy, and one if strangers' work hardly pays."""
    needed = math.ceil((speeds.nodes_for_trainer or 0) / speeds.nodes_per_verifier)
    if needed > verifiers:
        yield (
            f"Verifiers are the limit: it takes {needed} to keep the trainer busy, and the run has {verifiers}; "
            "add some to `devices.verifiers` or `verification.verifiers`."
        )
    if speeds.verifying_cost > 0.5:
        yield (
            f"Verifying a token costs {speeds.verifying_cost:.0%} as much as generating it, so volunteers save you "
            "little; nodes of your own in `verification.trusted_nodes` need no replay."
        )
