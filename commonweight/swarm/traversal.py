"""The visitor's end of the entry protocol: checking in, asking for a meeting, and punching a hole when asked."""

import socket
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from commonweight.errors import ProtocolError, UnreachableError
from commonweight.protocol.ids import PeerId
from commonweight.swarm.addresses import Endpoint, Route
from commonweight.swarm.dialing import CONNECT_TIMEOUT_S, Dialer
from commonweight.swarm.entry import (
    ENTRY_PROTOCOL,
    MAX_PORTS,
    Call,
    CheckIn,
    Meet,
    Meeting,
    Punch,
    Seen,
    ask,
    decode,
    ip_endpoint,
)
from commonweight.swarm.scope import Scope, is_loopback


class Traversal:
    def __init__(self, call: Call, scope: Scope, entry_routes: Sequence[Route], listening: Sequence[Endpoint]) -> None:
        self._call = call
        self._scope = scope
        self._entry_routes = entry_routes
        self._listening = listening
        self.exposed = [endpoint for endpoint in listening if not is_loopback(endpoint)]

    async def check_in(self, entry: PeerId) -> Seen:
        is_local = any(route.peer == entry and is_loopback(route.endpoint) for route in self._entry_routes)
        ports = sorted({endpoint.port for endpoint in (self._listening if is_local else self.exposed)})
        return await ask(self._call, entry, ENTRY_PROTOCOL, CheckIn(ports[:MAX_PORTS]), Seen, CONNECT_TIMEOUT_S)

    async def meet(self, relay: PeerId, peer: PeerId) -> Endpoint | None:
        try:
            meeting = await ask(self._call, relay, ENTRY_PROTOCOL, Meet(peer), Meeting, CONNECT_TIMEOUT_S)
        except ProtocolError:
            return None
        if not meeting.present:
            raise UnreachableError("it is not connected to its relay")
        return ip_endpoint(meeting.hole)

    async def answer_punch(self, dialer: Dialer, entry: PeerId, request: bytes) -> bytes:
        if not any(route.peer == entry for route in self._entry_routes):
            raise ProtocolError("Only an entry peer may arrange a meeting.")
        punch, punched = decode(request, Punch), False
        if (caller := ip_endpoint(punch.at)) and self._scope.permits(caller.host):
            if punch.is_open:
                with suppress(UnreachableError):
                    await dialer.dial([Route(caller, punch.peer)])
            else:
                punched = any(
                    _punch_hole(endpoint, caller) for endpoint in self.exposed if endpoint.kind == caller.kind
                )
        return msgspec.msgpack.encode(punched)


def _punch_hole(listening: Endpoint, towards: Endpoint) -> bool:
    """Send a SYN from the port that p2pd listens on. The other router drops it, but ours now expects an answer."""
    with suppress(OSError), socket.socket(socket.AF_INET if listening.kind == "ip4" else socket.AF_INET6) as punch:
        punch.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        punch.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        punch.setblocking(False)
        punch.bind((listening.host, listening.port))
        with suppress(BlockingIOError):
            punch.connect((towards.host, towards.port))
        return True
    return False
