"""An entry peer: a fixed address at which others join the DHT, and a relay. It knows nothing of any run."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from commonweight.runtime.files import lock_folder
from commonweight.swarm.home import keep_listen_addresses, kept_listen_addresses, load_identity
from commonweight.swarm.host import Swarm

KEY_NAME = "identity.key"


async def serve(
    home: Path, listen: Sequence[str], announce: Sequence[str], on_ready: Callable[[list[str]], None]
) -> None:
    """Runs until cancelled. `on_ready` gets the addresses to hand out, which stay the same across restarts."""
    with lock_folder(home, "stop it, or give this bootstrap peer another home"):
        identity = load_identity(home / KEY_NAME)
        async with Swarm(identity, listen=kept_listen_addresses(home, listen), announce=announce, relay=True) as swarm:
            keep_listen_addresses(home, listen, swarm.listening)
            on_ready(await swarm.addresses())
            await asyncio.Event().wait()
