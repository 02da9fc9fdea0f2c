"""The circuit relay's limits, and a check that they hold.

p2pd starts two relays at once: one with our limits, and a stock one that ends each circuit at 128 KiB. Whichever
starts last answers, so we ask for a reservation as a stranger would, and see which limits come with it.
"""

from commonweight.protocol.ids import PeerId
from commonweight.swarm.addresses import Route, endpoint_of
from commonweight.swarm.control import Control
from commonweight.swarm.wire import delimited, field, read_delimited, read_fields

RELAY_PROTOCOL = "/libp2p/circuit/relay/0.2.0/hop"

MAX_RESERVATIONS = 16384  # made in any 30 minutes, renewals included
MAX_CIRCUITS_PER_PEER = 256  # a coordinator behind NAT needs one for each node
CIRCUIT_BYTES = 4 << 30
CIRCUIT_S = 30 * 60
BUFFER_BYTES = 16 << 10

RELAY_FLAGS = (
    "-relayService=1",
    "-forceReachabilityPublic",  # or the relay with our limits doesn't start
    f"-relayMaxReservations={MAX_RESERVATIONS}",
    f"-relayMaxCircuits={MAX_CIRCUITS_PER_PEER}",
    f"-relayDataLimit={CIRCUIT_BYTES}",
    f"-relayTimeLimit={CIRCUIT_S}s",
    f"-relayBufferSize={BUFFER_BYTES}",
)
RELAY_ENVIRONMENT = {"GOMAXPROCS": "1"}  # on one thread, ours usually starts last; on more, it usually doesn't

# Fields of libp2p's HopMessage, and of its Limit.
_TYPE, _LIMIT, _STATUS, _DATA = 1, 4, 5, 2
_RESERVE, _OK = 0, 100
_MAX_MESSAGE_BYTES = 4096
_LEAST_USEFUL_BYTES = 1 << 30

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TIMEOUT_S = 15


async def reserve(control: Control, relay: PeerId) -> bool:
    """Ask for a slot, which lasts an hour or until we disconnect. False if refused, or if circuits would be small."""
    async with control.stream(relay, RELAY_PROTOCOL, _TIMEOUT_S) as (reader, writer):
        writer.write(delimited(field(_TYPE, _RESERVE)))
        answer = await read_delimited(reader, _MAX_MESSAGE_BYTES)
    sizes = [size for limit in read_fields(answer, _LIMIT, bytes) for size in read_fields(limit, _DATA, int)]
    return read_fields(answer, _STATUS, int) == [_OK] and all(size >= _LEAST_USEFUL_BYTES for size in sizes)


async def has_our_limits(stranger: Control, relay: PeerId, listen_address: str) -> bool:
    endpoint = endpoint_of(listen_address)
    await stranger.connect(
        Route(endpoint._replace(host=_LOOPBACK_OF.get(endpoint.host, endpoint.host)), relay), _TIMEOUT_S
    )
    return await reserve(stranger, relay)
