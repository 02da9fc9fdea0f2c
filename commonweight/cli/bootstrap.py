"""`bootstrap`: an entry peer, which may also seed a run's weights."""

import logging
from argparse import Namespace

from commonweight.errors import CommonweightError
from commonweight.protocol.ids import Identity
from commonweight.protocol.invite import Invite
from commonweight.runtime.processes import run_until_stopped, stop_with_parent_if_child

log = logging.getLogger(__name__)


def bootstrap(options: Namespace) -> None:
    from commonweight.node.policies import seed
    from commonweight.swarm.bootstrap import serve
    from commonweight.swarm.config import SwarmConfig
    from commonweight.swarm.host import Swarm
    from commonweight.weights.store import Store

    def on_ready(addresses: list[str]) -> None:
        log.info("Ready to serve as an entry peer, for runs that name it in swarm.entry_peers")
        print(*addresses, sep="\n", flush=True)

    async def keep_seeding(swarm: Swarm, identity: Identity) -> None:
        folder = options.home / "seed"
        store = Store(folder)
        try:
            folder.mkdir(exist_ok=True)
            store.create()
            await seed(swarm, identity, invite, store)
        except (CommonweightError, OSError) as error:
            log.warning("Seeding has stopped, but this peer goes on as an entry peer. %s", error)

    arguments = options.home, options.listen or SwarmConfig().listen, options.announce, on_ready
    stop_with_parent_if_child()
    if options.seed is None:
        run_until_stopped(lambda _: serve(*arguments))
    else:
        invite = Invite.parse(options.seed)
        run_until_stopped(lambda _: serve(*arguments, invite.addresses, keep_seeding))
