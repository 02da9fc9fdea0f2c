"""What peers may have us hold, how fast bytes may flow, and which addresses may be dialled."""

import asyncio
import resource
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import pytest

from commonweight.errors import UnreachableError
from commonweight.swarm import limits
from commonweight.swarm.addresses import AddressFilter, endpoint_of
from commonweight.swarm.limits import FREE_BYTES, Bandwidth, Meter, Pool, RateLimit
from commonweight.swarm.wire import LENGTH, frame
from tests.swarm.peers import ECHO, LOOPBACK, MIB, call, until

HOLD = "/test/hold/1"


@dataclass(eq=False)
class Stream:
    peer: str
    waiting_since: float | None = None
    dropped: bool = False

    def drop(self):
        self.dropped = True


async def serve_hold(server):
    held, release = [], asyncio.Event()

    async def hold(peer, request):
        held.append(peer)
        await release.wait()
        return request

    await server.serve(HOLD, hold, max_request_bytes=10)
    return held, release


def test_two_hundred_greedy_keys_leave_room_for_a_newcomer():
    pool = Pool(limits.STRANGER_STREAMS)
    admitted = [sum(pool.admit(Stream(str(key)), 1) for _ in range(100)) for key in range(200)]
    assert (admitted[0], admitted[-1]) == (32, 4)
    assert pool.admit(Stream("newcomer"), 1)


def test_a_full_pool_drops_only_those_who_keep_it_waiting():
    pool, streams = Pool(3), [Stream("answering"), Stream("slow", 100), Stream("large", 100)]
    assert all(pool.admit(stream, 100) for stream in streams) and pool.resize(streams[2], MIB, 100)
    assert not pool.admit(Stream("early"), 100.5)
    assert pool.admit(Stream("later"), 102)
    assert [stream.dropped for stream in streams] == [False, True, False]
    assert pool.admit(Stream("last"), 120)
    assert [stream.dropped for stream in streams] == [False, True, True] and pool.bytes == 0


def test_bytes_are_bounded_for_each_peer_and_in_all_but_small_messages_pass():
    pool, size = Pool(1000), 4 * MIB + FREE_BYTES
    streams = [Stream(str(key), 100) for key in range(5) for _ in range(10)]
    held = [pool.admit(stream, 100) and pool.resize(stream, size, 100) for stream in streams]
    assert [sum(held[start : start + 10]) for start in range(0, 50, 10)] == [8, 8, 8, 8, 0]
    assert pool.bytes == limits.POOL_BYTES and pool.resize(streams[-1], FREE_BYTES, 100)
    for stream in streams:
        pool.release(stream)
    assert (len(pool), pool.bytes, pool._streams_of, pool._bytes_of) == (0, 0, {}, {})


def test_buckets_are_separate_and_refill():
    limit = RateLimit(per_s=2, burst=2)
    assert [limit.delay_s("a", 100) for _ in range(4)] == [0, 0, 0.5, 1]
    assert limit.delay_s("b", 100) == 0
    assert [limit.delay_s("a", 200) for _ in range(3)] == [0, 0, 0.5]


async def test_strangers_who_take_every_stream_do_not_lock_out_an_established_peer(start, monkeypatch):
    monkeypatch.setattr(limits, "STRANGER_STREAMS", 3)
    server = await start(listen=LOOPBACK)
    stranger, established = [await start(entry_peers=await server.addresses()) for _ in range(2)]
    server.favour(lambda peer: peer == established.peer_id)
    held, release = await serve_hold(server)
    await until(
        lambda: stranger._discovery._entries and established._discovery._entries and not server._inbound.streams
    )
    calls = [asyncio.create_task(call(stranger, server, protocol=HOLD, timeout_s=120)) for _ in range(3)]
    await until(lambda: len(held) == 3)
    with pytest.raises(UnreachableError, match="closed early"):
        await call(stranger, server)
    assert await call(established, server) == b"hello"
    release.set()
    assert await asyncio.gather(*calls) == [b"hello"] * 3
    await until(lambda: call(stranger, server))


async def test_slow_senders_give_way_and_bytes_after_a_request_close_its_stream(start, monkeypatch):
    monkeypatch.setattr(limits, "STRANGER_STREAMS", 3)
    server = await start(listen=LOOPBACK)
    slow, newcomer = [await start(entry_peers=await server.addresses()) for _ in range(2)]
    held, release = await serve_hold(server)
    await until(lambda: slow._discovery._entries and newcomer._discovery._entries and not server._inbound.streams)
    async with AsyncExitStack() as stack:
        for _ in range(3):
            _, writer = await stack.enter_async_context(slow._control.stream(server.peer_id, ECHO, 30))
            writer.write(LENGTH.pack(MIB))
        await until(lambda: len(server._inbound.strangers) == 3)
        await until(lambda: call(newcomer, server))
    await until(lambda: not server._inbound.streams)
    async with slow._control.stream(server.peer_id, HOLD, 30) as (reader, writer):
        writer.write(frame(b"hello"))
        await until(lambda: held)
        writer.write(b"more")
        with suppress(ConnectionResetError):
            assert await asyncio.wait_for(reader.read(), 30) == b""
    release.set()


@pytest.mark.skipif(0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 8192, reason="needs 8,192 open files")
async def test_over_a_thousand_requests_are_held_at_once(pair, monkeypatch):
    for name in ("STREAMS_PER_PEER", "STREAMS_PER_PEER_WHEN_CROWDED"):
        monkeypatch.setattr(limits, name, 2000)
    server, client = pair
    held, release = await serve_hold(server)
    calls = []
    while len(calls) < 1500:
        calls += [asyncio.create_task(call(client, server, protocol=HOLD, timeout_s=300)) for _ in range(100)]
        await until(lambda: len(held) == len(calls))  # noqa: B023
    release.set()
    assert await asyncio.gather(*calls) == [b"hello"] * 1500


async def test_a_hasty_peer_is_delayed_and_not_refused(start, monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS_PER_S", 20)
    monkeypatch.setattr(limits, "REQUEST_BURST", 2)
    server = await start(listen=LOOPBACK)
    client = await start(entry_peers=await server.addresses())
    began = time.monotonic()
    assert await asyncio.gather(*(call(client, server) for _ in range(12))) == [b"hello"] * 12
    assert time.monotonic() - began >= 0.49


def test_a_cap_saves_up_next_to_nothing_while_idle():
    meter = Meter(1000)
    assert [meter.book(500, now) for now in (0, 0, 1000)] == pytest.approx([0.4, 0.9, 0.4])


async def test_a_small_call_overtakes_bulk_under_a_cap(start):
    server = await start(listen=LOOPBACK, bandwidth=Bandwidth(upload_bytes_per_s=12_500))
    client = await start(entry_peers=await server.addresses())
    bulk = [asyncio.create_task(call(client, server, bytes(MIB), timeout_s=300)) for _ in range(4)]
    await until(lambda: sum(stream.has_replied for stream in server._inbound.streams) >= 4)
    assert await call(client, server) == b"hello"
    assert not any(task.done() for task in bulk)
    for task in bulk:
        task.cancel()
    await asyncio.wait(bulk)


@pytest.mark.parametrize(
    ("invite", "permitted"),
    [
        ("203.0.113.7", "public"),
        ("203.0.113.7 127.0.0.1 192.168.1.5", "public"),
        ("169.254.1.1", "public"),
        ("192.168.1.5", "private public"),
        ("127.0.0.1 10.0.0.5", "loopback private public"),
        ("127.0.0.1", "loopback"),
    ],
)
def test_the_invite_decides_what_may_be_dialled(invite, permitted):
    hosts = {
        "loopback": "127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1",
        "private": "10.1.2.3 172.31.0.1 192.168.0.1 100.64.0.1 fd00::1 ::ffff:192.168.0.1",
        "public": "198.51.100.1 172.32.0.1 2001:db8::1",
        "never": "169.254.169.254 0.0.0.1 224.0.0.1 255.255.255.255 fe80::1 ff02::1 :: 64:ff9b::a00:1 2002:a00:1::",
    }
    scope = AddressFilter(endpoint_of(f"/ip4/{host}/tcp/1") for host in invite.split())
    for zone, examples in hosts.items():
        assert {scope.permits(host) for host in examples.split()} == {zone in permitted}, zone


def test_a_name_that_was_once_public_keeps_the_scope_public():
    scope = AddressFilter([endpoint_of("/dns4/entry.example/tcp/1")])
    assert not scope.permits("10.0.0.1")
    scope.add("10.0.0.5")
    assert scope.permits("10.0.0.1")
    for host in ("203.0.113.7", "10.0.0.5"):
        scope.add(host)
        assert not scope.permits("10.0.0.1")
