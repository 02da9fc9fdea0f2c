"""What the swarm's tests share."""

import asyncio
from contextlib import suppress

import psutil

from commonweight.errors import UnreachableError
from commonweight.swarm.addresses import route_of

LOOPBACK = ["/ip4/127.0.0.1/tcp/0"]
ECHO = "/test/echo/1"
MIB = 1 << 20


async def echo(peer, request):
    return request


async def call(client, server, request=b"hello", protocol=ECHO, max_reply_bytes=MIB, timeout_s=30):
    return await client.call(server.peer_id, protocol, request, max_reply_bytes=max_reply_bytes, timeout_s=timeout_s)


async def connect(swarm, address):
    """Dials `address`, whether or not the swarm's filter permits it."""
    await swarm._dialer.dial([], trusted=[route_of(address)])


async def until(condition):
    async with asyncio.timeout(120):
        while True:
            with suppress(UnreachableError):
                value = condition()
                if await value if asyncio.iscoroutine(value) else value:
                    return
            await asyncio.sleep(0.05)


def daemon_of(swarm):
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):  # another child may end meanwhile
            if str(swarm._folder / "control") in " ".join(child.cmdline()):
                return child
    raise AssertionError("the swarm has no daemon")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
