"""A node pays nothing for the coordinator's outages, and is not called slow for one bad moment of its own."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from benchmarks.simulation.clock import VirtualLoop
from benchmarks.simulation.coordinator import coordinator, seeded_identity
from benchmarks.simulation.node import Character, Node
from commonweight.coordinator.membership import load_standings
from commonweight.errors import UnreachableError
from commonweight.protocol.envelope import sign
from commonweight.protocol.messages import Offer, Verdict
from commonweight.runtime.tasks import in_background


class Volunteer:
    def __init__(self, run, seed, tokens_per_second=300):
        self._run, self._identity = run, seeded_identity(random.Random(seed))
        self.node = Node(self._call, Character(tokens_per_second))
        self.is_cut_off, self.offers = False, []

    @property
    def quota(self):
        return load_standings(self._run.ledger).of(self._identity.peer_id).quota

    async def _call(self, message):
        await asyncio.sleep(0.05)
        if self.is_cut_off:
            raise UnreachableError
        signed = sign(self._identity, self._run.identity.signer.run, message)
        if isinstance(reply := await self._run.orchestrator.server.reply(self._identity.peer_id, signed), Offer):
            self.offers.append(reply)
        return reply

    async def next_lease(self):
        heard = len(self.offers)
        await until(lambda: any(offer.leases for offer in self.offers[heard:]))


async def until(condition):
    async with asyncio.timeout(3600):
        while not condition():
            await asyncio.sleep(0.1)


async def take_steps(run, count):
    last = run.orchestrator.step + count
    await until(lambda: run.orchestrator.step >= last)


@asynccontextmanager
async def established(run, count):
    volunteers = [Volunteer(run, seed) for seed in range(count)]
    async with in_background(run.orchestrator.run(), *(each.node.run() for each in volunteers)):
        await take_steps(run, 6)
        await volunteers[0].next_lease()
        yield volunteers


def outcomes(run):
    return Counter(verdict.message.outcome.value for verdict in run.ledger.messages(Verdict))


@pytest.fixture
def live(tmp_path):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner, coordinator(tmp_path, random.Random(9), 4, 2, 1e5) as run:
        yield lambda story: runner.run(story(run))


@pytest.mark.parametrize("stalled_s", [60, 3000])
@pytest.mark.parametrize("comes_back", [True, False])
def test_a_stalled_coordinator_blames_no_node_and_takes_the_results_that_waited(live, stalled_s, comes_back):
    async def story(run):
        async with established(run, 1) as [volunteer]:
            quota, volunteer.is_cut_off = volunteer.quota, True
            held = [lease for lease, _, result in run.ledger.open_leases() if not result]
            asyncio.get_running_loop().stall(stalled_s)
            await asyncio.sleep(5)  # it has to dial again
            volunteer.is_cut_off = not comes_back
            await until(lambda: all(map(run.ledger.verdict_on, held)))
            ended = {run.ledger.verdict_on(lease).message.outcome.value for lease in held}
            assert ended == {"accepted" if comes_back else "unchecked"} and volunteer.quota >= quota

    live(story)


@pytest.mark.parametrize(("cut_off", "outcome"), [(3, "unchecked"), (1, "lost")])
def test_silence_is_a_nodes_fault_unless_all_nodes_fall_silent_together(live, cut_off, outcome):
    async def story(run):
        async with established(run, 3) as volunteers:
            quota = volunteers[0].quota
            for each in volunteers[:cut_off]:
                each.is_cut_off = True
            await asyncio.sleep(60)
            assert outcomes(run).keys() == {"accepted", outcome}
            assert (volunteers[0].quota < quota) == (outcome == "lost")

    live(story)


def test_a_runs_only_node_is_not_compared_with_nodes_that_have_left(live):
    async def story(run):
        async with established(run, 3) as volunteers:
            for each in volunteers:
                each.is_cut_off = True
            await asyncio.sleep(60)
            slow = Volunteer(run, seed=7, tokens_per_second=3)
            async with in_background(slow.node.run()):
                await take_steps(run, 2)
            assert not any(offer.warning for offer in slow.offers)

    live(story)


def test_one_slow_lease_such_as_an_engines_restart_brings_no_warning(live):
    async def story(run):
        async with established(run, 3) as [restarting, *_]:
            usual, restarting.node._character = restarting.node._character, Character(tokens_per_second=30)
            await restarting.next_lease()
            restarting.node._character = usual
            await take_steps(run, 20)
            assert not any(offer.warning for offer in restarting.offers)

    live(story)
