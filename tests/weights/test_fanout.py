"""Nodes that serve each other."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from commonweight.errors import ProtocolError, UnreachableError
from commonweight.protocol.blocks import (
    MAX_PULL_BYTES,
    MAX_SEEK_BYTES,
    PEERS_PROTOCOL,
    TICKET_VERSIONS,
    TRACKER_PROTOCOL,
    BundleId,
    Contact,
    Leads,
    Pull,
    Seek,
    Ticket,
)
from commonweight.protocol.envelope import reopen, sign
from commonweight.protocol.ids import Identity
from commonweight.protocol.limits import BLOCK_BYTES
from commonweight.runtime.tasks import Change, in_background, run_together
from commonweight.swarm.host import Swarm
from commonweight.weights import picker
from commonweight.weights.bundle import Bundle, span, to_bitmap
from commonweight.weights.follower import Follower
from tests.weights.origin import OPERATOR, RUN, Line, Origin, holds, new_store

LOOPBACK = ["/ip4/127.0.0.1/tcp/0"]


@pytest.fixture
def nobody_starves(monkeypatch):
    """Or a slow machine would change what the origin sends."""
    monkeypatch.setattr(picker, "STARVED_S", 1000)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


async def take(follower, policy):
    await follower.fetch(await follower.manifest(policy.id))


async def test_the_origin_sends_one_copy_of_shards_and_patches_however_many_join(
    origin, new_line, tmp_path, nobody_starves
):
    stores = [new_store(tmp_path / str(number)) for number in range(6)]
    followers = [Follower(new_line(dialable=number != 0), store) for number, store in enumerate(stores)]
    async with in_background(*(follower.serve() for follower in followers)):
        first = origin.publish()
        await run_together(*(follower.latest() for follower in followers))
        await run_together(*(take(follower, first) for follower in followers[:-1]))
        await take(followers[-1], first)  # a latecomer
        assert all(holds(store, first) for store in stores)
        assert origin.sent.total() < 1.01 * origin.size

        origin.sent.clear()
        second = origin.publish(every=2)
        await run_together(*(take(follower, second) for follower in followers))
        assert all(holds(store, second) for store in stores)
        patch_bytes = sum(file.size for file in second.message.patches[0].files)
        assert origin.sent.total() < patch_bytes + 1000 * (len(stores) + 1)


async def test_blocks_are_passed_on_before_the_download_ends(origin, new_line, tmp_path, nobody_starves):
    policy, stores = origin.publish(), [new_store(tmp_path / name) for name in ("first", "second")]
    shard, sent = policy.message.shards[0], Counter()

    async def withhold_block_5(fetch, block):
        sent[fetch] += 1
        return await asyncio.Event().wait() if (fetch.file, fetch.block) == (shard.id, 5) else block

    def blocks_in(store):
        path = store.unfinished_path(shard.id)
        data = path.read_bytes() if path.exists() else b""
        return sum(any(data[start : start + 64]) for start in range(0, len(data), BLOCK_BYTES))

    origin.on_send = withhold_block_5
    followers = [Follower(new_line(), store) for store in stores]
    await run_together(*(follower.latest() for follower in followers))
    async with in_background(*(job for each in followers for job in (each.serve(), take(each, policy)))):
        await until(lambda: all(blocks_in(store) == 7 for store in stores))
    assert {count for fetch, count in sent.items() if fetch.file == shard.id} == {1}


async def test_a_node_serves_only_those_whom_the_coordinator_admits(origin, store, new_line):
    holder, guest, stranger = new_line(), new_line(), new_line()
    follower = Follower(holder, store)

    async def ticket_of(line):
        seek = line.sign(Seek([])).raw
        reply = await line.swarm.call(OPERATOR.peer_id, TRACKER_PROTOCOL, seek, max_reply_bytes=1 << 16, timeout_s=1)
        return reopen(reply, Leads).message.ticket

    async def pull(line, ticket, policy):
        request = line.sign(Pull(ticket, BundleId(policy.id, None), 1, 0)).raw
        peer = holder.identity.peer_id
        return await line.swarm.call(peer, PEERS_PROTOCOL, request, max_reply_bytes=2 << 20, timeout_s=1)

    async with in_background(follower.serve()):
        await take(follower, policy := origin.publish())
        ticket = await ticket_of(guest)
        block = origin.store.read_block(policy.message.shards[0].id, 0)
        assert await pull(guest, ticket, policy) == b"\xff\x03" + block
        with pytest.raises(UnreachableError, match="another node's"):
            await pull(stranger, ticket, policy)
        with pytest.raises(UnreachableError, match="not signed by"):
            await pull(stranger, stranger.sign(Ticket(stranger.identity.peer_id, 99)).raw, policy)

        origin.banned.add(guest.identity.peer_id)
        with pytest.raises(ProtocolError, match="banned"):
            await Follower(guest, store).latest()
        await take(follower, later := origin.publish(version=TICKET_VERSIONS + 1))
        with pytest.raises(UnreachableError, match="run out"):
            await pull(guest, ticket, later)


class Sources:
    """Peers that claim every block of a policy. The good one waits until the others have shown what they are."""

    def __init__(self, origin, policy):
        self.origin, self.bundle = origin, Bundle(policy)
        self.asked, self.good_blocks, self.allowance, self.changed = Counter(), [], 3, Change()

    def handler(self, kind):
        async def answer(peer, request):
            block = reopen(request, Pull).message.block
            bitmap = to_bitmap(span(0, self.bundle.blocks), self.bundle.blocks)
            if block is None:
                return bitmap
            file, index = self.bundle.locate(block)
            data = self.origin.store.read_block(file.id, index)
            if file in self.bundle.lists and kind != "stalled":
                return bitmap + data
            self.asked[kind] += 1
            self.changed.notify()
            if kind == "corrupt":
                return bitmap + bytes(len(data))
            while kind == "stalled" or len(self.asked) < 3 or len(self.good_blocks) >= self.allowance:
                await self.changed.wait()
            self.good_blocks.append(block)
            return bitmap + data

        return answer


async def test_v11_with_a_dead_a_stalled_and_a_corrupt_source_a_fourth_serves_and_a_restart_resumes(
    tmp_path, store, caplog
):
    origin = Origin(tmp_path / "origin", blocks=12)
    policy = origin.publish()
    sources, contacts, identity = Sources(origin, policy), {}, Identity.generate()

    async def advise(peer, request):
        ticket = sign(OPERATOR, RUN, Ticket(peer, 0)).raw
        return sign(OPERATOR, RUN, Leads(ticket, policy.id, list(contacts.values()), [], 1.0)).raw

    def full_blocks_on_disk():
        path = store.unfinished_path(policy.message.shards[0].id)
        data = path.read_bytes() if path.exists() else b""
        return {1 + start // BLOCK_BYTES for start in range(0, len(data), BLOCK_BYTES) if any(data[start : start + 64])}

    async with AsyncExitStack() as stack:
        coordinator = await stack.enter_async_context(Swarm(OPERATOR, listen=LOOPBACK))
        await origin.serve(coordinator)
        await coordinator.serve(TRACKER_PROTOCOL, advise, max_request_bytes=MAX_SEEK_BYTES)
        async with Swarm(Identity.generate(), listen=LOOPBACK) as dead:
            contacts["dead"] = Contact(dead.peer_id, await dead.addresses())
        for kind in ("stalled", "corrupt", "good"):
            source = await stack.enter_async_context(Swarm(Identity.generate(), listen=LOOPBACK))
            await source.serve(PEERS_PROTOCOL, sources.handler(kind), max_request_bytes=MAX_PULL_BYTES)
            contacts[kind] = Contact(source.peer_id, await source.addresses())
        entry = await coordinator.addresses()

        async with (
            Swarm(identity, entry_peers=entry) as swarm,
            in_background(take(Follower(Line(swarm, identity), store), policy)),
        ):
            await until(lambda: len(full_blocks_on_disk()) >= 2 and "wrong hash" in caplog.text)
        assert caplog.text.count(f"Taking no more blocks from {contacts['corrupt'].peer}") == 1

        kept, sources.good_blocks, sources.allowance = full_blocks_on_disk(), [], 1000
        async with Swarm(identity, entry_peers=entry) as swarm, asyncio.timeout(200):
            await take(Follower(Line(swarm, identity), store), policy)

    assert holds(store, policy)
    assert not kept & set(sources.good_blocks)
    assert origin.sent.total() == len(policy.raw)
