"""The circuit relay's limits, and a check that they hold.

p2pd starts two relays at once: one with our limits, and a stock one that ends each circuit at 128 KiB. Whichever
starts last answers, so we ask for a reservation as a stranger would, and see which limits come with it.
"""

from pathlib import Path

from commonweight.protocol.ids import Identity, PeerId
from commonweight.swarm.addresses import endpoint_of
from commonweight.swarm.control import Control, read_delimited, varint
from commonweight.swarm.daemon import daemon_flags, running_daemon

RELAY_PROTOCOL = "/libp2p/circuit/relay/0.2.0/hop"

MAX_RESERVATIONS = 128
MAX_CIRCUITS_PER_PEER = 16
CIRCUIT_BYTES = 4 << 30
CIRCUIT_S = 30 * 60
BUFFER_BYTES = 64 << 10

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

_RESERVE = b"\x02\x08\x00"  # HopMessage(type=RESERVE), behind its length
_OUR_LIMIT = b"\x08" + varint(CIRCUIT_S) + b"\x10" + varint(CIRCUIT_BYTES)  # Limit(duration, data)
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TIMEOUT_S = 15


async def reserve(control: Control, relay: PeerId) -> bytes:
    """The relay's answer to a request for a slot, as an encoded HopMessage."""
    async with control.stream(relay, RELAY_PROTOCOL, _TIMEOUT_S) as (reader, writer):
        writer.write(_RESERVE)
        return await read_delimited(reader)


async def has_our_limits(relay: PeerId, listen_address: str, folder: Path) -> bool:
    endpoint = endpoint_of(listen_address)
    endpoint = endpoint._replace(host=_LOOPBACK_OF.get(endpoint.host, endpoint.host))
    control = Control(folder / "stranger")
    async with running_daemon(control, Identity.generate(), daemon_flags((), ()), {}):
        await control.connect(relay, str(endpoint), _TIMEOUT_S)
        return _OUR_LIMIT in await reserve(control, relay)
