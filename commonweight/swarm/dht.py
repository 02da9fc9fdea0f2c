"""A client of libp2p's Kademlia DHT that asks one server and follows no referral.

Bootstrap peers are the servers. p2pd's own client would dial every address that any answer names.
"""

import random
from collections.abc import Sequence
from contextlib import suppress

from commonweight.errors import ProtocolError
from commonweight.protocol.ids import Cid, PeerId, cid_bytes
from commonweight.swarm.addresses import peer_bytes, peer_from_bytes, route_of
from commonweight.swarm.control import Control
from commonweight.swarm.wire import delimited, field, pack_address, read_delimited, read_fields, unpack_address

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
