"""Runs a bootstrap peer: a DHT server and relay at a fixed address. It need know nothing of any run."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from commonweight.protocol.ids import Identity
from commonweight.runtime.files import lock_folder
from commonweight.swarm.home import keep_listen_addresses, kept_listen_addresses, load_identity
from commonweight.swarm.host import Swarm

KEY_NAME = "identity.key"


async def serve(
    home: Path,
    listen: Sequence[str],
    announce: Sequence[str],
    on_ready: Callable[[list[str]], None],
    entry_peers: Sequence[str] = (),
    side_job: Callable[[Swarm, Identity], Awaitable[None]] | None = None,
) -> None:
    """Serve until cancelled. `on_ready` gets the addresses to hand out, which stay the same across restarts."""
    with lock_folder(home, "stop it, or give this bootstrap peer another home"):
        identity, kept = load_identity(home / KEY_NAME), kept_listen_addresses(home, listen)
        async with Swarm(identity, listen=kept, announce=announce, entry_peers=entry_peers, relay=True) as swarm:
            keep_listen_addresses(home, listen, swarm.listening)
            on_ready(await swarm.addresses())
            if side_job:
                await side_job(swarm, identity)
            await asyncio.Event().wait()
