"""A peer that follows a run's policies and passes them on, and does no other work."""

import asyncio
import logging

from commonweight.errors import ProtocolError, UnreachableError
from commonweight.node.holdings import Holdings
from commonweight.node.link import Link
from commonweight.protocol.ids import Identity
from commonweight.protocol.invite import Invite
from commonweight.runtime.tasks import Change, in_background
from commonweight.swarm.host import Swarm
from commonweight.weights.store import Store

_POLL_S = 1.0

log = logging.getLogger(__name__)


async def seed(swarm: Swarm, identity: Identity, invite: Invite, store: Store) -> None:
    """Runs until cancelled. It deletes whatever else `store` holds."""
    said = ""

    def say(state: str) -> None:
        nonlocal said
        if state != said:
            log.info("%s", said := state)

    async def join() -> None:
        await link.join(lambda reason: say(f"The seed is waiting for {reason}"))

    link, change = Link(swarm, identity, invite), Change()
    await join()
    holdings = Holdings(link, store, change, in_use=set)
    async with in_background(holdings.follow()):
        while True:
            try:
                holdings.wanted = [await holdings.follower.latest()]
            except ProtocolError as error:
                say(f"The seed is waiting. {error}")
            except UnreachableError:
                await join()
            else:
                change.notify()
                if holdings.newest:
                    say(f"Seeding the policy of step {holdings.newest.message.step}")
            await asyncio.sleep(_POLL_S)
