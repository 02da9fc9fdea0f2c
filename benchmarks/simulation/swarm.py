"""A seeded swarm on a virtual clock: slow and fast nodes, delay, loss, partitions, churn, cheats and hoarders."""

import asyncio
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.simulation.clock import VirtualLoop
from benchmarks.simulation.coordinator import Coordinator, coordinator, seeded_identity
from benchmarks.simulation.node import Character, Node
from commonweight.errors import UnreachableError
from commonweight.protocol.envelope import Message, Signed, sign
from commonweight.protocol.messages import Result
from commonweight.runtime.tasks import Spawn, in_background, now

SLOWEST_TOKENS_PER_SECOND = 5.0
SPEED_RATIO = 30

_LOSS = 0.005  # of requests, and again of replies
_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Phase:
    """The shares are of the swarm's nodes. Whoever leaves, or is banned, is replaced by a machine with a fresh key."""

    seconds: float
    cheating: float = 0.0
    leaving_each_minute: float = 0.0
    cut_off: float = 0.0
    hoarders: int = 0


@dataclass(frozen=True)
class Scale:
    nodes: int = 1000
    groups_per_step: int = 256
    step_s: float = 20.0
    replayed_per_second: float = 100_000.0


@dataclass
class History:
    steps: list[int] = field(default_factory=list)  # taken in each phase
    forged_and_trained: int = 0
    honest_and_banned: int = 0
    cheats_banned: int = 0


def simulate(folder: Path, seed: int, scale: Scale, phases: list[Phase]) -> History:
    rng = random.Random(seed)
    with (
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
        coordinator(folder, rng, scale.groups_per_step, scale.step_s, scale.replayed_per_second) as run,
    ):
        return runner.run(_Swarm(run, rng, scale).live_through(phases))


class _Swarm:
    def __init__(self, run: Coordinator, rng: random.Random, scale: Scale) -> None:
        self._run = run
        self._rng = rng
        self._nodes = scale.nodes
        # Places keep their speed whoever takes them, so that every swarm of one seed has the same machines.
        self._machines = [
            Character(SLOWEST_TOKENS_PER_SECOND * SPEED_RATIO ** rng.random(), rng.uniform(20, 60), rng.uniform(1, 5))
            for _ in range(scale.nodes)
        ]
        self._lives: dict[int, asyncio.Task[None]] = {}
        self._phase = Phase(0)
        self._history = History()

    async def live_through(self, phases: list[Phase]) -> History:
        orchestrator = self._run.orchestrator
        async with in_background(orchestrator.run()) as spawn:
            for phase in phases:
                self._enter(phase, spawn)
                step, end = orchestrator.step, now() + phase.seconds
                while now() < end:
                    await asyncio.sleep(1)
                    for place in range(self._nodes if phase.leaving_each_minute else 0):
                        if self._rng.random() < phase.leaving_each_minute / 60:
                            self._lives[place].cancel()
                self._history.steps.append(orchestrator.step - step)
        self._history.forged_and_trained = self._run.trainer.forged
        return self._history

    def _enter(self, phase: Phase, spawn: Spawn) -> None:
        before, self._phase = self._phase, phase
        for place in range(self._nodes + phase.hoarders):
            if place not in self._lives:
                spawn(self._occupy(place))
            elif self._cheats(place, before) != self._cheats(place, phase):
                self._lives[place].cancel()
        for place in range(self._nodes + phase.hoarders, self._nodes + before.hoarders):
            self._lives[place].cancel()

    async def _occupy(self, place: int) -> None:
        while place < self._nodes + self._phase.hoarders:
            life = self._lives[place] = asyncio.create_task(self._live(place))
            try:
                await asyncio.wait([life])
            finally:
                life.cancel()
            if not life.cancelled():
                life.result()
        del self._lives[place]

    async def _live(self, place: int) -> None:
        identity, delay_s = seeded_identity(self._rng), self._rng.uniform(0.01, 0.15)
        character = self._machines[place] if place < self._nodes else Character(hoards=True)
        if cheats := self._cheats(place, self._phase):
            # Half forge at once, and the others once they are established.
            character = replace(character, honest_results=self._rng.choice([0, 4]))

        async def cross() -> None:
            if self._rng.random() < _LOSS or self._nodes * (1 - self._phase.cut_off) <= place < self._nodes:
                await asyncio.sleep(_TIMEOUT_S)
                raise UnreachableError
            await asyncio.sleep(delay_s)

        async def call(message: Message) -> Message:
            # Only what the ledger keeps is really signed.
            kept = isinstance(message, Result)
            signed = sign(identity, self._run.identity.signer.run, message) if kept else Signed(message, "", b"")
            await cross()
            reply = await self._run.orchestrator.server.reply(identity.peer_id, signed)
            await cross()
            return reply

        await Node(call, character).run()
        self._history.cheats_banned += cheats
        self._history.honest_and_banned += not cheats

    def _cheats(self, place: int, phase: Phase) -> bool:
        return place < self._nodes * phase.cheating
