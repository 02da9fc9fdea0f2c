"""The policies that a node holds. The next one arrives while the engine generates on this one.

A policy that is refused changes nothing: the node goes on with those that it has.

A peer that follows a run's policies and passes them on, and does no other work.

Gets a past policy from a live run, for someone who checks a proof and does no work.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from commonweight.errors import CommonweightError, ProtocolError, UnreachableError
from commonweight.model.config import parse_config
from commonweight.node.client import CoordinatorClient
from commonweight.protocol.ids import Cid, Identity
from commonweight.protocol.invite import Invite
from commonweight.protocol.limits import MAX_POLICIES
from commonweight.protocol.messages import Manifest
from commonweight.runtime.tasks import Change, in_background, now
from commonweight.swarm.host import Swarm
from commonweight.weights.exchange import OutdatedError, RunClient
from commonweight.weights.follower import DiskError, Follower
from commonweight.weights.store import Policy, Store

Admit = Callable[[Manifest], Awaitable[None]]  # the volunteer's say, before a download

_RETRY_S = 2.0
_MAX_RETRY_S = 60.0


_POLL_S = 1.0


_JOIN_TIMEOUT_S = 20.0

log = logging.getLogger(__name__)


class _Setback(NamedTuple):
    reason: str
    at: float
    pause_s: float


class PolicyCache:
    def __init__(
        self, line: RunClient, store: Store, change: Change, in_use: Callable[[], set[Cid]], admit: Admit | None = None
    ) -> None:
        self.follower = Follower(line, store)
        self._change = change
        self._in_use = in_use
        self._admit = admit
        self._highest = _newest(self.follower.known)
        self._setbacks: dict[Cid, _Setback] = {}
        self.wanted: list[Cid] = []  # by the coordinator, the latest first
        self.held: dict[Cid, Policy] = {}

    @property
    def missing(self) -> list[Cid]:
        return [cid for cid in self.wanted if cid not in self.held]

    @property
    def newest(self) -> Policy | None:
        return _newest(self.held)

    @property
    def problem(self) -> str:
        """What a missing policy is waiting for, if it could not simply be downloaded."""
        reason = next((self._setbacks[cid].reason for cid in self.missing if cid in self._setbacks), "")
        return reason and f"a policy that it can take. {reason}"

    def usable(self) -> list[Cid]:
        """What to ask for leases on: the policies wanted, and the newest that we have while a newer one arrives."""
        newest = self.newest
        return [cid for cid, policy in self.held.items() if cid in self.wanted or policy is newest][-MAX_POLICIES:]

    async def follow(self) -> None:
        async with in_background(self.follower.serve()):
            while True:
                self._setbacks = {cid: setback for cid, setback in self._setbacks.items() if cid in self.missing}
                paused = {cid for cid, setback in self._setbacks.items() if now() < setback.at + setback.pause_s}
                if due := [cid for cid in self.missing if cid not in paused]:
                    await self._try(due[0])
                else:
                    await self._change.wait(_RETRY_S if paused else None)

    async def _try(self, cid: Cid) -> None:
        try:
            await self._get(cid)
        except OutdatedError as error:
            log.debug("%s", error)
        except (ProtocolError, UnreachableError, DiskError) as error:
            if isinstance(error, DiskError) and not self.held:
                raise
            self._note_setback(cid, error)

    async def _get(self, cid: Cid) -> None:
        is_latest = cid == self.wanted[0]
        policy = await self.follower.manifest(cid)
        parse_config(policy.message.config)
        if is_latest:
            self._check_is_newer(policy)
        if self._admit:
            await self._admit(policy.message)
        await self.follower.fetch(policy, self._release(), lambda: cid not in self.wanted)
        self.held[cid] = policy
        self.follower.keep_only(self._release())
        self._change.notify()

    def _check_is_newer(self, policy: Policy) -> None:
        highest = self._highest
        if highest and policy.id != highest.id and policy.message.version <= highest.message.version:
            raise ProtocolError(
                f"The coordinator names version {policy.message.version} as its latest policy, "
                f"but it has already signed another as version {highest.message.version}."
            )
        self._highest = policy

    def _release(self) -> set[Cid]:
        """Let go of the policies that nothing needs, and return those that must stay on disk."""
        keep = self._in_use().union(self.usable(), self.wanted)
        self.held = {cid: policy for cid, policy in self.held.items() if cid in keep}
        return keep

    def _note_setback(self, cid: Cid, error: CommonweightError) -> None:
        last = self._setbacks.get(cid)
        if not last or last.reason != str(error):
            log.warning("Could not take a policy, and will try again. %s", error)
        pause_s = min(2 * last.pause_s, _MAX_RETRY_S) if last and isinstance(error, ProtocolError) else _RETRY_S
        self._setbacks[cid] = _Setback(str(error), now(), pause_s)


def _newest(policies: dict[Cid, Policy]) -> Policy | None:
    return max(policies.values(), key=lambda policy: policy.message.version, default=None)


async def seed(swarm: Swarm, identity: Identity, invite: Invite, store: Store) -> None:
    """Runs until cancelled. It deletes whatever else `store` holds."""
    said = ""

    def say(state: str) -> None:
        nonlocal said
        if state != said:
            log.info("%s", said := state)

    async def join() -> None:
        await link.join(lambda reason: say(f"The seed is waiting for {reason}"))

    link, change = CoordinatorClient(swarm, identity, invite), Change()
    await join()
    holdings = PolicyCache(link, store, change, in_use=set)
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


async def fetch_past_policy(invite: Invite, policy: Policy, folder: Path) -> list[Path]:
    store, identity = Store(folder), Identity.generate()
    store.create()
    async with Swarm(identity, entry_peers=invite.addresses) as swarm:
        link = CoordinatorClient(swarm, identity, invite)
        try:
            async with asyncio.timeout(_JOIN_TIMEOUT_S):
                await link.join(lambda _: None)
        except TimeoutError:
            raise UnreachableError(
                f"The run's coordinator did not answer in {_JOIN_TIMEOUT_S:g} s; ask its operator for a copy."
            ) from None
        await Follower(link, store).fetch_past(policy)
    return store.paths(policy.message.shards)
