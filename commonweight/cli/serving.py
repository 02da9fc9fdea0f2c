"""The commands that lend a machine: `node` and `bootstrap`."""

import logging
from argparse import Namespace

from commonweight.protocol.invite import Invite
from commonweight.runtime.children import stop_with_parent_if_child
from commonweight.runtime.signals import run_until_stopped

log = logging.getLogger(__name__)


def node(options: Namespace) -> None:
    from commonweight.node.allowance import Allowance
    from commonweight.node.daemon import NodeSettings, volunteer

    invite = Invite.parse(options.invite)
    stop_with_parent_if_child()
    settings = NodeSettings(
        options.home,
        options.device,
        options.threads,
        listen=options.listen,
        announce=options.announce,
        name=options.name,
        allowance=Allowance(options.max_upload, options.max_download, options.max_disk, options.max_memory),
    )
    run_until_stopped(lambda _: volunteer(invite, settings))


def bootstrap(options: Namespace) -> None:
    from commonweight.bootstrap.peer import serve
    from commonweight.swarm.config import SwarmConfig

    def on_ready(addresses: list[str]) -> None:
        log.info("Ready to serve as an entry peer, for runs that name it in swarm.entry_peers")
        print(*addresses, sep="\n", flush=True)

    stop_with_parent_if_child()
    run_until_stopped(lambda _: serve(options.home, options.listen or SwarmConfig().listen, options.announce, on_ready))
