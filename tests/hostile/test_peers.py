"""Strangers misbehave, over loopback, towards one real run. After each test its honest node must still earn credit."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle

import psutil
import pytest
from msgspec.msgpack import encode
from msgspec.structs import replace

from commonweight.ledger.status import run_status
from commonweight.protocol import limits
from commonweight.protocol.envelope import VERSION, reopen, sign
from commonweight.protocol.ids import Identity, cid_bytes, content_id
from commonweight.protocol.invite import Invite
from commonweight.protocol.messages import (
    BLOCKS_PROTOCOL,
    WORK_PROTOCOL,
    Ask,
    Hello,
    Lease,
    Offer,
    Outcome,
    Received,
    Refusal,
    Result,
    TurnResult,
    Verdict,
    Welcome,
)
from commonweight.protocol.tokens import pack_tokens
from commonweight.swarm.limits import POOL_BYTES, STREAMS_PER_PEER
from commonweight.swarm.wire import frame
from commonweight.verification.standing import NEWCOMER_TURNS, PROBATION_TOKENS
from tests.commands import Daemon, wait_until
from tests.hostile.stranger import Stranger
from tests.toy import write_toy_inputs

pytestmark = pytest.mark.timeout(1200)  # the first test's includes the start of the run

ENDLESS = ["--set", "steps=1000000", "--set", "train.learning_rate=1e-5"]
KEYS = 200
TURNS_UNDER_WAY = 3 * 4 * 16  # at most: the groups of three steps
AT_ONCE_S = 40  # generous, but short of the minute after which any unfinished request is closed
GREEDY = Ask("hostile", "float32", 1 << 40, 1 << 40, [], [], None, limits.MAX_WAIT_S)
# It can't be learned, so steps never end for want of unequal rewards. Its pause keeps the run from taking a whole core.
REWARDS = """
import itertools
import time

calls = itertools.count()

def score(completion, row):
    time.sleep(0.01)
    return next(calls) % 3
"""


class Run:
    def __init__(self, folder, coordinator, invite):
        self.folder, self.coordinator, self.invite = folder, coordinator, invite
        self.strangers = set()

    def status(self):
        assert self.coordinator.poll() is None
        return run_status(self.folder)

    def honest_credit(self):
        return sum(node.credit for node in self.status().nodes if node.id not in self.strangers)

    async def goes_on(self):
        before = self.honest_credit()
        await until(lambda: self.honest_credit() > before)

    @asynccontextmanager
    async def crowd(self, size):
        async with AsyncExitStack() as stack:
            crowd = [await stack.enter_async_context(Stranger(self.invite)) for _ in range(size)]
            self.strangers.update(stranger.key.peer_id for stranger in crowd)
            yield crowd


async def until(condition, timeout_s=400):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.2)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    home = tmp_path_factory.mktemp("hostile")
    config = write_toy_inputs(home)
    config.write_text(config.read_text().replace('eval_data = "test.jsonl"', ""))
    (home / "rewards.py").write_text(REWARDS)
    with (
        Daemon(home / "run.log", "run", config, "--dir", home / "run", *ENDLESS) as coordinator,
        Daemon(home / "node.log", "node", invite := coordinator.first_line(), "--home", home / "node") as node,
    ):
        run = Run(home / "run", coordinator, Invite.parse(invite))
        wait_until(lambda: run.honest_credit() >= PROBATION_TOKENS, coordinator, node, timeout_s=600)
        yield run


@pytest.fixture
async def run(running):
    yield running
    await running.goes_on()
    assert "Traceback" not in running.coordinator.log
    assert not any(node.credit for node in running.status().nodes if node.id in running.strangers)


@pytest.fixture
async def stranger(run):
    async with run.crowd(1) as [stranger]:
        yield stranger


def signed_body(stranger, kind, body):
    tag, key = bytes([VERSION, kind.KIND]), stranger.key
    return frame(tag + key.public_key + key.sign(b"commonweight" + tag + cid_bytes(stranger.run) + body) + body)


async def is_closed_at_once(stranger, data, protocol=WORK_PROTOCOL):
    async with asyncio.timeout(AT_ONCE_S):
        return await stranger.call(data, protocol) is None


async def test_an_oversized_message_is_refused_on_its_length_alone(stranger):
    for protocol, limit in (WORK_PROTOCOL, limits.MAX_REQUEST_BYTES), (BLOCKS_PROTOCOL, limits.MAX_FETCH_BYTES):
        for length in limit + 1, 2**32 - 1:
            assert await is_closed_at_once(stranger, length.to_bytes(4, "big"), protocol)
    largest = signed_body(stranger, Hello, encode({"x": bytes(limits.MAX_REQUEST_BYTES - 106)}))
    assert len(largest) == 4 + limits.MAX_REQUEST_BYTES
    assert reopen(await stranger.call(largest), Welcome)


async def test_a_truncated_message_closes_its_stream(stranger):
    whole = stranger.signed(GREEDY)
    for size in 0, 2, 4, 50, len(whole) - 1:
        stream = stranger.open(data=whole[:size])
        stream.close()
        assert await asyncio.wait_for(stream.reply(), AT_ONCE_S) is None
    for size in 0, 1, 98, len(whole) - 5:
        assert await is_closed_at_once(stranger, frame(whole[4:][:size]))
    assert await is_closed_at_once(stranger, signed_body(stranger, Ask, encode(GREEDY)[:-1]))


async def test_deep_nesting_and_vast_lists_are_refused(stranger):
    def hello_with(value):
        return signed_body(stranger, Hello, b"\x81\xa1x" + value)

    assert reopen(await stranger.call(hello_with(b"\x91" * 100 + b"\x00")), Welcome)
    for value in b"\x91" * 4_000_000 + b"\x00", b"\x81\x00" * 2_000_000 + b"\x00", b"\xdd\xff\xff\xff\xff":
        assert await is_closed_at_once(stranger, hello_with(value))
    too_many = replace(GREEDY, unsettled=[stranger.run] * (limits.MAX_UNSETTLED_LEASES + 1))
    assert await is_closed_at_once(stranger, stranger.signed(too_many))


async def test_a_message_counts_only_if_its_sender_signed_it_for_this_run(stranger):
    good = sign(stranger.key, stranger.run, Hello()).raw
    unsigned = good[:34] + bytes(64) + good[98:]
    borrowed = sign(Identity.generate(), stranger.run, Hello()).raw
    for raw in unsigned, borrowed, sign(stranger.key, content_id(b"another run"), Hello()).raw, encode({}):
        assert await is_closed_at_once(stranger, frame(raw))
    assert await is_closed_at_once(stranger, stranger.signed(Welcome(b"", b"")))
    assert reopen(await stranger.call(frame(good)), Welcome)
    assert reopen(await stranger.call(frame(b"\x02" + good[1:])), Refusal).raw[0] == VERSION


async def test_a_flood_of_streams_is_cut_to_each_key_s_share(run):
    async with run.crowd(10) as crowd:
        floods = [[stranger.open() for _ in range(100)] for stranger in crowd]
        await until(lambda: all(sum(not s.closed for s in flood) <= STREAMS_PER_PEER for flood in floods), AT_ONCE_S)
        await run.goes_on()


async def test_slow_senders_share_a_bounded_memory(run):
    coordinator = psutil.Process(run.coordinator.pid)
    before = coordinator.memory_info().rss
    all_but_a_byte = frame(bytes(limits.MAX_REQUEST_BYTES))[:-1]
    async with run.crowd(16) as crowd:
        streams = []
        for stranger in crowd * 6:
            streams.append(stranger.open())
            await streams[-1].write(all_but_a_byte)
        await until(lambda: sum(not s.closed for s in streams) * len(all_but_a_byte) < 1.1 * POOL_BYTES, AT_ONCE_S)
        assert coordinator.memory_info().rss - before < 2 * POOL_BYTES
        await run.goes_on()
        async with run.crowd(1) as [newcomer]:
            assert await newcomer.request(Hello(), Welcome)


class Beggar:
    """Asks for all the work there is, and claims to hold whatever policies it hears of."""

    def __init__(self, stranger):
        self.stranger = stranger
        self.leases, self.verdicts, self.banned = {}, [], False

    async def beg(self, answer):
        policies = []
        while not self.banned:
            ask = replace(GREEDY, policies=policies, latest=next(iter(policies), None), unsettled=list(self.leases))
            offer = await self.stranger.request(ask, Offer)
            for receipt in offer.receipts:
                self.verdicts.append(reopen(receipt.verdict, Verdict).message)
                del self.leases[self.verdicts[-1].lease]
            for lease in (reopen(raw, Lease) for raw in offer.leases):
                self.leases[lease.id] = lease.message
                if answer:
                    assert await self.stranger.request(Result(lease.id, answer(lease.message)), Received)
            policies, self.banned = offer.policies, offer.banned


@asynccontextmanager
async def begging(run, answer=None):
    async with run.crowd(KEYS) as crowd:
        beggars = [Beggar(stranger) for stranger in crowd]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(beggar.beg(answer)) for beggar in beggars]
            yield beggars
            for task in tasks:
                task.cancel()
        for stranger in crowd:  # gives its leases and its seat back, for the next test's sake
            await stranger.request(replace(GREEDY, turns=0, wait_s=0.01), Offer)


async def test_keys_that_never_answer_hold_few_tasks_and_do_not_stop_the_training(run):
    async with begging(run) as beggars:
        await until(lambda: any(beggar.leases for beggar in beggars))
        step = run.status().step
        await until(lambda: run.status().step >= step + 3)  # more than can have been under way
        held = [sum(len(lease.turns) for lease in beggar.leases.values()) for beggar in beggars]
        assert max(held) <= NEWCOMER_TURNS
        assert sum(held) <= TURNS_UNDER_WAY, "newcomers together get no more than the rest"


async def test_keys_that_answer_with_junk_are_banned(run):
    def well_formed(lease):
        caps = (turn.max_tokens for turn in lease.turns)
        return [TurnResult(pack_tokens([2 + at % 10 for at in range(cap)]), bytes(2 * cap)) for cap in caps]

    junk = cycle([well_formed, lambda _: [], lambda lease: [TurnResult(b"\xff" * 4, bytes(2))] * len(lease.turns)])
    async with begging(run, lambda lease: next(junk)(lease)) as beggars:
        await until(lambda: sum(beggar.banned for beggar in beggars) >= 6)
        for beggar in beggars:
            assert await beggar.stranger.request(Result(content_id(b"no lease"), []), Refusal)
    for beggar in beggars:
        assert not beggar.banned or any(verdict.outcome is Outcome.REJECTED for verdict in beggar.verdicts)
