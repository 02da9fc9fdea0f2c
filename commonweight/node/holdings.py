"""The policies that a node holds. The next one arrives while the engine generates on this one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from commonweight.errors import ProtocolError, UnreachableError
from commonweight.node.link import Link
from commonweight.protocol.ids import Cid
from commonweight.protocol.limits import MAX_POLICIES
from commonweight.protocol.messages import Manifest
from commonweight.rollout.architecture import parse_config
from commonweight.runtime.tasks import Change
from commonweight.weights.follower import Follower
from commonweight.weights.store import Policy, Store

Admit = Callable[[Manifest], Awaitable[None]]

_RETRY_S = 2.0

log = logging.getLogger(__name__)


class Holdings:
    def __init__(self, *arguments: Any) -> None:
        if isinstance(arguments[0], Follower):  # until the session passes its link
            self._start(*arguments)
        else:
            link: Link = arguments[0]
            store: Store = arguments[1]
            self._start(Follower(store, link.fetch_block, link.run, link.coordinator), *arguments[2:])

    def _start(
        self, follower: Follower, change: Change, in_use: Callable[[], set[Cid]], admit: Admit | None = None
    ) -> None:
        self._admit = admit
        self.problem = ""  # why the policy that is wanted most is not here, if something is wrong
        self._follower = follower
        self._change = change
        self._in_use = in_use
        self.wanted: list[Cid] = []  # by the coordinator, the latest first
        self.held: dict[Cid, Policy] = {}

    @property
    def missing(self) -> list[Cid]:
        return [cid for cid in self.wanted if cid not in self.held]

    @property
    def newest(self) -> Policy | None:
        return max(self.held.values(), key=lambda policy: policy.message.version, default=None)

    def usable(self) -> list[Cid]:
        """What to ask for leases on: the policies wanted, and the newest that we have while a newer one arrives."""
        newest = self.newest
        return [cid for cid, policy in self.held.items() if cid in self.wanted or policy is newest][-MAX_POLICIES:]

    async def follow(self) -> None:
        while True:
            while not self.missing:
                await self._change.wait()
            try:
                policy = await self._follower.manifest(self.missing[0])
                parse_config(policy.message.config)
                if self._admit:
                    await self._admit(policy.message)
                # A download is finished even if a newer policy appears meanwhile: patches then close the gap.
                await self._follower.fetch(policy.message)
            except (ProtocolError, UnreachableError) as error:
                log.warning("Could not get the policy, and will try again. %s", error)
                await asyncio.sleep(_RETRY_S)
            else:
                self.held[policy.id] = policy
                keep = self._in_use().union(self.usable())
                self.held = {cid: policy for cid, policy in self.held.items() if cid in keep}
                self._follower.keep_only(self.held.values())
                self._change.notify()
