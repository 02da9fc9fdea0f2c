"""A peer's standing with its entry peers: connected to each, checked in, relayed if need be, and in their DHT."""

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
class _Visit:
    """All that an entry peer knows of us ends with the connection."""

    is_bootstrap: bool = False
    open_at: Endpoint | None = None
    relayed: bool = False
    provided: tuple[set[Cid], list[str]] | None = None
    check_in_at: float = 0.0
    reserve_at: float = 0.0


class Discovery:
    """`assumed` are our addresses until an entry peer has tried them; `certain` ones need no trying."""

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
        self._visits: dict[PeerId, _Visit] = {}
        self._keys: set[Cid] = set()
        self._is_callable = False
        self._change = Change()
        self.assumed: list[str] = []
        self.certain: list[str] = []

    @property
    def dht_servers(self) -> list[PeerId]:
        return [peer for peer, visit in self._visits.items() if visit.is_bootstrap]

    def addresses(self) -> list[str]:
        if self.certain:
            return self.certain
        visits = self._visits
        direct = [str(Route(visit.open_at, self._peer)) for visit in visits.values() if visit.open_at]
        relayed = [
            str(Route(entry.endpoint, self._peer, entry.peer))
            for entry in self._entry_routes
            if entry.peer in visits and visits[entry.peer].relayed and not entry.relay
        ]
        return list(dict.fromkeys(direct + relayed))[:MAX_ADDRESSES] if visits else self.assumed[:MAX_ADDRESSES]

    def become_callable(self) -> None:
        self._is_callable = True
        self._change.notify()

    def provide(self, key: Cid) -> None:
        self._keys = self._keys | {key}
        self._change.notify()

    async def keep(self, entry: PeerId) -> None:
        delay_s = FIRST_RETRY_S
        while True:
            began = time.monotonic()
            try:
                await self._dialer.reach(entry)
                await self._attend(entry)
            except (UnreachableError, ProtocolError) as error:
                log.debug("Entry peer %s: %s", entry, error)
            has_lasted = self._visits.pop(entry, None) and time.monotonic() - began > MAX_RETRY_S
            delay_s = FIRST_RETRY_S if has_lasted else min(1.5 * delay_s, MAX_RETRY_S)
            await asyncio.sleep(delay_s)

    async def _attend(self, entry: PeerId) -> None:
        visit, dials = _Visit(), self._dialer.entry_dials[entry]
        while await self._dialer.is_connected(entry) and dials == self._dialer.entry_dials[entry]:
            now = time.monotonic()
            if now >= visit.check_in_at:
                seen = await self._check_in(entry)
                visit.is_bootstrap, visit.open_at = seen.bootstrap, ip_endpoint(seen.open_at)
                visit.check_in_at, visit.provided = now + CHECK_IN_S, None
                self._visits[entry] = visit
            if visit.is_bootstrap:
                async with reaching(entry, CONNECT_TIMEOUT_S):
                    await self._keep_slot(entry, visit, now)
                    await self._keep_records(entry, visit)
            await self._change.wait(WATCH_S)

    async def _keep_slot(self, entry: PeerId, visit: _Visit, now: float) -> None:
        if visit.open_at or self.certain or not self._is_callable:
            visit.relayed, visit.reserve_at = False, 0.0
        elif now >= visit.reserve_at:
            visit.relayed = await reserve(self._control, entry)
            visit.reserve_at = now + (RENEW_S if visit.relayed else CHECK_IN_S)

    async def _keep_records(self, entry: PeerId, visit: _Visit) -> None:
        keys, addresses = self._keys, self.addresses()
        if addresses and visit.provided != (keys, addresses):
            for key in keys:
                await add_provider(self._control, entry, key, self._peer, addresses)
            visit.provided = keys, addresses


async def add_provider(control: Control, server: PeerId, key: Cid, peer: PeerId, addresses: Sequence[str]) -> None:
    locations = (field(_ADDRESSES, pack_address(route_of(address).location)) for address in addresses)
    provider = field(_PROVIDERS, field(_ID, peer_bytes(peer)) + b"".join(locations))
    async with control.stream(server, DHT_PROTOCOL, TIMEOUT_S) as (reader, writer):
        # A record gets no answer, so the one to a ping shows that it has been read.
        writer.write(delimited(_about(key, _ADD_PROVIDER) + provider) + delimited(field(_TYPE, _PING)))
        await read_delimited(reader, _MAX_MESSAGE_BYTES)


async def get_providers(control: Control, server: PeerId, key: Cid) -> Providers:
    async with control.stream(server, DHT_PROTOCOL, TIMEOUT_S) as (reader, writer):
        writer.write(delimited(_about(key, _GET_PROVIDERS)))
        return read_providers(read_fields(await read_delimited(reader, _MAX_MESSAGE_BYTES), _PROVIDERS, bytes))


def read_providers(records: list[bytes]) -> Providers:
    """A new sample each time, so that false providers can delay finding the true one but not hide it."""
    providers = {}
    for record in random.sample(records, min(len(records), MAX_PROVIDERS)):
        with suppress(ProtocolError):
            if peer := peer_from_bytes(b"".join(read_fields(record, _ID, bytes))):
                packed = read_fields(record, _ADDRESSES, bytes)
                packed = random.sample(packed, min(len(packed), _MAX_ADDRESSES_READ))
                providers[peer] = [f"{unpack_address(location)}/p2p/{peer}" for location in packed]
    return providers


def _about(key: Cid, kind: int) -> bytes:
    multihash = cid_bytes(key)[2:]
    return field(_TYPE, kind) + field(_KEY, multihash)
