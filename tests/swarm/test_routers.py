"""Peers on hosts of their own, in a closed network with real NAT. What flowed where is read from the interfaces."""

import asyncio
import os
import select
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from commonweight.errors import UnreachableError
from commonweight.protocol.ids import Identity, content_id
from commonweight.swarm import discovery, nat
from commonweight.swarm.addresses import reachability
from commonweight.swarm.host import Swarm
from commonweight.swarm.limits import Bandwidth
from tests.namespaces import Network, why_unavailable
from tests.swarm.peers import ECHO, MIB, call, echo, until

ANYWHERE = ["/ip4/0.0.0.0/tcp/4001"]
KEY = content_id(b"a run")


class Peer:
    """A swarm with its own thread, which stays on `host`."""

    def __init__(self, stack, host, identity=None, **options):
        self.host = host
        with host.entered():
            self._loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
        stack.callback(self._loop.close)
        stack.callback(thread.join)
        stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.swarm = self.do(Swarm(identity or Identity.generate(), **options).__aenter__())
        stack.callback(lambda: self.do(self.swarm.__aexit__()))
        self.do(self.swarm.serve(ECHO, echo, max_request_bytes=MIB))

    def do(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(300)

    def addresses(self):
        self.do(until(lambda: self.swarm._is_entry_peer or self.swarm._discovery.dht_servers))
        self.do(until(self.swarm.addresses))
        return self.do(self.swarm.addresses())

    def exchange_a_block(self, other):
        block = os.urandom(MIB)
        self.swarm.introduce(other.swarm.peer_id, other.addresses())
        assert self.do(call(self.swarm, other.swarm, block, timeout_s=120)) == block


@pytest.fixture(scope="module")
def network():
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as network:
        yield network


@pytest.fixture(scope="module")
def bootstrap(network):
    with ExitStack() as stack:
        host = network.host()
        yield Peer(stack, host, listen=[f"/ip4/{host.ip}/tcp/4001"], relay=True)


@pytest.fixture
def join(bootstrap):
    with ExitStack() as stack:
        yield lambda host, **options: Peer(stack, host, entry_peers=bootstrap.addresses(), **options)


def relayed_bytes(bootstrap, caller, called):
    caller.addresses()
    before = bootstrap.host.traffic()[0]
    caller.exchange_a_block(called)
    return bootstrap.host.traffic()[0] - before


def test_two_peers_behind_nat_meet_at_the_relay(network, bootstrap, join):
    one, other = join(network.host_behind_nat()), join(network.host_behind_nat(), listen=ANYWHERE)
    assert [reachability(peer.addresses()) for peer in (one, other)] == ["relayed", "relayed"]
    assert relayed_bytes(bootstrap, one, other) > 2 * MIB


def test_a_public_peer_learns_its_address_and_is_dialled_back(network, bootstrap, join, monkeypatch):
    monkeypatch.setattr(nat, "CALLBACK_TIMEOUT_S", 60)
    monkeypatch.setattr(nat, "DIAL_BACK_TIMEOUT_S", 60)
    public, hidden = join(network.host(), listen=ANYWHERE), join(network.host_behind_nat())
    assert public.addresses() == [f"/ip4/{public.host.ip}/tcp/4001/p2p/{public.swarm.peer_id}"]
    assert relayed_bytes(bootstrap, public, hidden) < MIB / 10


def test_a_public_invite_keeps_a_node_from_dialling_its_own_network(network, bootstrap, join):
    """The liar names the node's own addresses in the DHT, in an introduction, and in libp2p's handshake."""
    node, host, liar = join(network.host_behind_nat()), network.host(), Identity.generate()
    with node.host.entered():
        printer = socket.create_server(("0.0.0.0", 631))
    lies = [f"/ip4/{ip}/tcp/631" for ip in ("127.0.0.1", node.host.ip)]
    told = [f"{lie}/p2p/{liar.peer_id}" for lie in (*lies, "/dns4/localhost/tcp/631", "/ip6/::ffff:7f00:1/tcp/631")]
    true_address = f"/ip4/{host.ip}/tcp/4001/p2p/{liar.peer_id}"
    with printer:
        node.addresses()
        for is_first in (True, False):  # the second time, p2pd has heard the liar's own list
            with ExitStack() as stack:
                peer = Peer(stack, host, liar, listen=ANYWHERE, announce=lies, entry_peers=bootstrap.addresses())
                peer.addresses()
                peer.do(discovery.add_provider(peer.swarm._control, bootstrap.swarm.peer_id, KEY, liar.peer_id, told))
                node.do(until(lambda: node.swarm.providers(KEY)))
                node.swarm.introduce(liar.peer_id, told)
                if is_first:
                    with pytest.raises(UnreachableError, match="not an address that we may dial"):
                        node.do(call(node.swarm, liar))
                node.swarm.introduce(liar.peer_id, [*told, true_address])
                node.do(until(lambda: call(node.swarm, liar)))
        assert select.select([printer], [], [], 0)[0] == []


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_cap_holds_at_the_interface_at_every_moment(network, bootstrap, join, direction):
    bytes_per_s, block = 10**6, bytes(256 << 10)
    capped = join(network.host(), listen=ANYWHERE, bandwidth=Bandwidth(**{f"{direction}_bytes_per_s": bytes_per_s}))
    free = join(network.host(), listen=ANYWHERE)
    server, client = (capped, free) if direction == "upload" else (free, capped)

    async def give(peer, request):
        return block

    async def fetch():
        options = {"max_reply_bytes": len(block), "timeout_s": 120, "expected_bytes": len(block)}
        return await asyncio.gather(*(client.swarm.call(server.swarm.peer_id, ECHO, b"", **options) for _ in range(16)))

    server.do(server.swarm.serve(ECHO, give, max_request_bytes=0))
    client.swarm.introduce(server.swarm.peer_id, server.addresses())
    began, counter = time.monotonic(), ["upload", "download"].index(direction)
    before = capped.host.traffic()[counter]
    fetching = asyncio.run_coroutine_threadsafe(fetch(), client._loop)
    while True:
        is_done, count = fetching.done(), capped.host.traffic()[counter] - before
        assert count <= bytes_per_s * (time.monotonic() - began + 0.2)
        if is_done:
            break
        time.sleep(0.2)
    assert fetching.result() == [block] * 16 and count > 16 * len(block)
