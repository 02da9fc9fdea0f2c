"""How a trainer's machines find each other at their meeting, which is torchrun's rendezvous address."""

import asyncio
import logging
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import NamedTuple

import psutil

from commonweight.swarm.addresses import split_host_port

RETRY_S = 2.0
_KEEPALIVE_S = 15
_KEEPALIVE_PROBES = 8  # a machine that misses this many in a row is gone

log = logging.getLogger(__name__)


class Cluster(NamedTuple):
    """The number of a trainer's machines, and the "host:port" at which the first waits for the others."""

    machines: int = 1
    meeting: str | None = None

    @property
    def address(self) -> tuple[str, int]:
        host, port = split_host_port(str(self.meeting))
        return host.strip("[]"), port


def is_meeting(text: str) -> bool:
    """Return whether `text` is a HOST:PORT that other machines can dial."""
    try:
        return split_host_port(text)[1] > 0
    except ValueError:
        return False


async def interface_towards(cluster: Cluster) -> str | None:
    """Return the network interface by which this machine reaches the meeting. No packet is sent to find it."""
    loop = asyncio.get_running_loop()
    try:
        route, _ = await loop.create_datagram_endpoint(asyncio.DatagramProtocol, remote_addr=cluster.address)
    except OSError:
        return None
    with closing(route):
        own = route.get_extra_info("sockname")[0]
    return next((name for name, held in psutil.net_if_addrs().items() if own in [each.address for each in held]), None)


@asynccontextmanager
async def open_meeting(cluster: Cluster) -> AsyncIterator[asyncio.Task[None]]:
    """Wait until the first machine listens, and yield a task that ends when it stops, even by a loss of power."""
    reader, writer = await _connect_when_open(*cluster.address)
    over = asyncio.create_task(_until_closed(reader))
    try:
        _enable_keepalive(writer.get_extra_info("socket"))
        yield over
    finally:
        over.cancel()
        writer.close()


async def _connect_when_open(host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    warned = False
    while True:
        try:
            return await asyncio.open_connection(host, port)
        except OSError as error:
            if not warned and not isinstance(error, ConnectionRefusedError):
                log.warning("Can't reach %s yet: %s", host, error)
                warned = True
        await asyncio.sleep(RETRY_S)


def _enable_keepalive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)


async def _until_closed(reader: asyncio.StreamReader) -> None:
    with suppress(OSError):
        while await reader.read(1):
            pass
