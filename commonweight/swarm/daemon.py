"""Starts p2pd, go-libp2p's daemon, so that it never outlives us.

It exits when its lifeline closes. If we die before that is open, its first line of output meets a closed pipe, or
failing that its idle timer ends it. Left to its defaults it maps no ports and contacts nobody.
"""

import asyncio
import errno
import os
import socket
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress

from commonweight.errors import UnreachableError, UsageError, WorkerError
from commonweight.protocol.ids import Identity
from commonweight.swarm.addresses import endpoint_of
from commonweight.swarm.control import Control, hivemind_file

START_TIMEOUT_S = 60
MAX_CONNECTIONS = 8192

_ENVIRONMENT = {
    "LIBP2P_TCP_REUSEPORT": "false",  # or two daemons could share a port, and each get half of the other's callers
    "GOGC": "20",  # by default Go lets garbage double the heap
}


def pick_ports(listen: Sequence[str]) -> list[str]:
    """`listen` with port 0 replaced. p2pd would say nothing of an unusable address while another one works."""
    picked = []
    with ExitStack() as sockets:
        for address in listen:
            endpoint = endpoint_of(address)
            if endpoint.kind not in ("ip4", "ip6"):
                raise UsageError(f"Can't listen on {address}: listen on an IP address, and announce the name.")
            family = socket.AF_INET if endpoint.kind == "ip4" else socket.AF_INET6
            try:
                server = sockets.enter_context(socket.create_server((endpoint.host, endpoint.port), family=family))
            except OSError as error:
                cause = {
                    errno.EADDRINUSE: "the port is in use; stop the program that has it, or choose another",
                    errno.EADDRNOTAVAIL: "this machine has no such address; listen on 0.0.0.0, and announce this one",
                    errno.EACCES: "the port needs privileges; choose one above 1023",
                }.get(error.errno or 0, error.strerror)
                raise UsageError(f"Can't listen on {address}: {cause}.") from None
            picked.append(str(endpoint._replace(port=server.getsockname()[1])))
    return picked


def daemon_flags(listen: Sequence[str], announce: Sequence[str]) -> list[str]:
    """Without the DHT, AutoNAT, AutoRelay and hole punching, each of which dials whatever address it is told."""
    flags = ["-natPortMap=0", "-autoRelay=0", "-relayDiscovery=0", "-relayService=0"]
    flags += ["-connManager", f"-connHi={MAX_CONNECTIONS}", f"-connLo={MAX_CONNECTIONS * 3 // 4}"]
    flags.append(f"-hostAddrs={','.join(listen)}" if listen else "-noListenAddrs")
    if announce:
        flags.append(f"-announceAddrs={','.join(announce)}")
    return flags


@asynccontextmanager
async def running_daemon(
    control: Control, identity: Identity, flags: Sequence[str], environment: Mapping[str, str]
) -> AsyncIterator[asyncio.subprocess.Process]:
    control.socket_path.unlink(missing_ok=True)
    try:
        process = await asyncio.create_subprocess_exec(
            hivemind_file("hivemind_cli/p2pd"),
            f"-listen=/unix{control.socket_path}",
            "-id=/dev/stdin",  # so that no copy of the key is left on disk
            f"-idleTimeout={START_TIMEOUT_S}s",
            *flags,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env={**os.environ, **environment, **_ENVIRONMENT},
            start_new_session=True,
        )
    except OSError as error:
        raise WorkerError(f"The network process (p2pd) could not be started: {error}.") from None
    assert process.stdin and process.stdout
    output: deque[bytes] = deque(maxlen=4)
    draining = asyncio.create_task(_drain(process.stdout, output))
    try:
        process.stdin.write(identity.to_key_file())
        process.stdin.close()
        async with AsyncExitStack() as stack:
            if not await _open_lifeline(control, stack, draining):
                cause = b"".join(output).decode(errors="replace").strip().rpartition("\n")[2] or "it gave no reason"
                raise WorkerError(f"The network process (p2pd) did not start: {cause}.")
            yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        await draining


async def _open_lifeline(control: Control, stack: AsyncExitStack, draining: asyncio.Task[None]) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(START_TIMEOUT_S):
            while not draining.done():
                with suppress(UnreachableError):
                    await stack.enter_async_context(control.lifeline())
                    return True
                await asyncio.sleep(0.02)
    return False


async def _drain(pipe: asyncio.StreamReader, last_chunks: deque[bytes]) -> None:
    while chunk := await pipe.read(1024):
        last_chunks.append(chunk)
