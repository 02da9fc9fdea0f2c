"""Gets a past policy from a live run, for someone who checks a proof and does no work."""

import asyncio
from pathlib import Path

from commonweight.errors import UnreachableError
from commonweight.node.link import Link
from commonweight.protocol.ids import Identity
from commonweight.protocol.invite import Invite
from commonweight.swarm.host import Swarm
from commonweight.weights.follower import Follower
from commonweight.weights.store import Policy, Store

_JOIN_TIMEOUT_S = 20.0


async def fetch_past_policy(invite: Invite, policy: Policy, folder: Path) -> list[Path]:
    store, identity = Store(folder), Identity.generate()
    store.create()
    async with Swarm(identity, entry_peers=invite.addresses) as swarm:
        link = Link(swarm, identity, invite)
        try:
            async with asyncio.timeout(_JOIN_TIMEOUT_S):
                await link.join(lambda _: None)
        except TimeoutError:
            raise UnreachableError(
                f"The run's coordinator did not answer in {_JOIN_TIMEOUT_S:g} s; ask its operator for a copy."
            ) from None
        await Follower(link, store).fetch_past(policy)
    return store.paths(policy.message.shards)
