"""Keeps a peer findable through its entry peers, and speaks the two Kademlia queries that we need."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from commonweight.errors import ProtocolError, UnreachableError
from commonweight.protocol.ids import Cid, PeerId, cid_bytes
from commonweight.runtime.tasks import Change
from commonweight.swarm.addresses import Endpoint, Route, peer_bytes, peer_from_bytes, route_of
from commonweight.swarm.control import Control
from commonweight.swarm.dialer import CONNECT_TIMEOUT_S, MAX_ADDRESSES, Dialer, reaching
from commonweight.swarm.nat import Seen, ip_endpoint, reserve
from commonweight.swarm.wire import delimited, field, pack_address, read_delimited, read_fields, unpack_address

WATCH_S = 1.0
CHECK_IN_S = 60.0
RENEW_S = 300.0
FIRST_RETRY_S = 0.25
MAX_RETRY_S = 5.0

DHT_PROTOCOL = "/ipfs/kad/1.0.0"
MAX_PROVIDERS = 16
MAX_RECORDS_READ = 1024
TIMEOUT_S = 10

Providers = dict[PeerId, list[str]]

# Fields of Kademlia's Message and of its Peer.
_TYPE, _KEY, _PROVIDERS, _ID, _ADDRESSES = 1, 2, 9, 1, 2
_ADD_PROVIDER, _GET_PROVIDERS, _PING = 2, 3, 5
_MAX_MESSAGE_BYTES = 4 << 20
_MAX_ADDRESSES_READ = 64

log = logging.getLogger(__name__)


@dataclass
class _EntryState:
    """What one entry peer knows of us, all of which ends with the connection."""

    is_bootstrap: bool = False
    open_at: Endpoint | None = None
    relayed: bool = False
    provided: tuple[set[Cid], list[str]] | None = None
    check_in_at: float = 0.0
    reserve_at: float = 0.0


class Discovery:
    """Stays connected to each entry peer, checks in, holds a relay slot if need be, and keeps our DHT records.

    `assumed` are our addresses until an entry peer has tried them. `certain` ones need no trying.
    """

    def __init__(
        self,
        peer: PeerId,
        entry_routes: Sequence[Route],
        control: Control,
        dialer: Dialer,
        check_in: Callable[[PeerId], Awaitable[Seen]],
    ) -> None:
        self._peer = peer
        self._entry_routes = entry_routes
        self._control = control
        self._dialer = dialer
        self._check_in = check_in
        self._entries: dict[PeerId, _EntryState] = {}
        self._keys: set[Cid] = set()
        self._is_callable = False
        self._change = Change()
        self.assumed: list[str] = []
        self.certain: list[str] = []

    @property
    def dht_servers(self) -> list[PeerId]:
        return [peer for peer, state in self._entries.items() if state.is_bootstrap]

    def addresses(self) -> list[str]:
        """Return where others can dial us now, direct addresses first."""
        if self.certain:
            return self.certain
        entries = self._entries
        direct = [str(Route(state.open_at, self._peer)) for state in entries.values() if state.open_at]
        relayed = [
            str(Route(entry.endpoint, self._peer, entry.peer))
            for entry in self._entry_routes
            if entry.peer in entries and entries[entry.peer].relayed and not entry.relay
        ]
        return list(dict.fromkeys(direct + relayed))[:MAX_ADDRESSES] if entries else self.assumed[:MAX_ADDRESSES]

    def become_callable(self) -> None:
        """Note that we serve a protocol, which makes a relay slot worth holding."""
        self._is_callable = True
        self._change.notify()

    def provide(self, key: Cid) -> None:
        self._keys = self._keys | {key}
        self._change.notify()

    async def keep(self, entry: PeerId) -> None:
        """Stay in touch with one entry peer until cancelled, and dial it again with backoff when that fails."""
        delay_s = FIRST_RETRY_S
        while True:
            began = time.monotonic()
            try:
                await self._dialer.reach(entry)
                await self._maintain(entry)
            except (UnreachableError, ProtocolError) as error:
                log.debug("Entry peer %s: %s", entry, error)
            has_lasted = self._entries.pop(entry, None) and time.monotonic() - began > MAX_RETRY_S
            delay_s = FIRST_RETRY_S if has_lasted else min(1.5 * delay_s, MAX_RETRY_S)
            await asyncio.sleep(delay_s)

    async def _maintain(self, entry: PeerId) -> None:
        state, dials = _EntryState(), self._dialer.entry_dials[entry]
        while await self._dialer.is_connected(entry) and dials == self._dialer.entry_dials[entry]:
            now = time.monotonic()
            if now >= state.check_in_at:
                seen = await self._check_in(entry)
                state.is_bootstrap, state.open_at = seen.bootstrap, ip_endpoint(seen.open_at)
                state.check_in_at, state.provided = now + CHECK_IN_S, None
                self._entries[entry] = state
            if state.is_bootstrap:
                async with reaching(entry, CONNECT_TIMEOUT_S):
                    await self._keep_slot(entry, state, now)
                    await self._keep_records(entry, state)
            await self._change.wait(WATCH_S)

    async def _keep_slot(self, entry: PeerId, state: _EntryState, now: float) -> None:
        if state.open_at or self.certain or not self._is_callable:
            state.relayed, state.reserve_at = False, 0.0
        elif now >= state.reserve_at:
            state.relayed = await reserve(self._control, entry)
            state.reserve_at = now + (RENEW_S if state.relayed else CHECK_IN_S)

    async def _keep_records(self, entry: PeerId, state: _EntryState) -> None:
        keys, addresses = self._keys, self.addresses()
        if addresses and state.provided != (keys, addresses):
            for key in keys:
                await add_provider(self._control, entry, key, self._peer, addresses)
            state.provided = keys, addresses


async def add_provider(control: Control, server: PeerId, key: Cid, peer: PeerId, addresses: Sequence[str]) -> None:
    """Tell one DHT server that `peer` provides `key` at `addresses`."""
    locations = (field(_ADDRESSES, pack_address(route_of(address).location)) for address in addresses)
    provider = field(_PROVIDERS, field(_ID, peer_bytes(peer)) + b"".join(locations))
    async with control.stream(server, DHT_PROTOCOL, TIMEOUT_S) as (reader, writer):
        # A record gets no answer, so the one to a ping shows that it has been read.
        writer.write(delimited(_query(key, _ADD_PROVIDER) + provider) + delimited(field(_TYPE, _PING)))
        await read_delimited(reader, _MAX_MESSAGE_BYTES)


async def get_providers(control: Control, server: PeerId, key: Cid) -> Providers:
    """Ask one DHT server for the providers of `key`. No referral is followed."""
    async with control.stream(server, DHT_PROTOCOL, TIMEOUT_S) as (reader, writer):
        writer.write(delimited(_query(key, _GET_PROVIDERS)))
        return read_providers(read_fields(await read_delimited(reader, _MAX_MESSAGE_BYTES), _PROVIDERS, bytes))


def read_providers(records: list[bytes]) -> Providers:
    """Decode a random sample of provider records, so that false ones can delay the true one but not hide it."""
    providers = {}
    for record in random.sample(records, min(len(records), MAX_PROVIDERS)):
        with suppress(ProtocolError):
            if peer := peer_from_bytes(b"".join(read_fields(record, _ID, bytes))):
                packed = read_fields(record, _ADDRESSES, bytes)
                packed = random.sample(packed, min(len(packed), _MAX_ADDRESSES_READ))
                providers[peer] = [f"{unpack_address(location)}/p2p/{peer}" for location in packed]
    return providers


def _query(key: Cid, kind: int) -> bytes:
    multihash = cid_bytes(key)[2:]
    return field(_TYPE, kind) + field(_KEY, multihash)
