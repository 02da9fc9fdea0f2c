"""A node that speaks the work protocol as ours does, and only pretends to download and to generate."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from benchmarks.simulation import model
from benchmarks.simulation.coordinator import GROUP_SIZE
from commonweight.errors import UnreachableError
from commonweight.protocol import limits
from commonweight.protocol.envelope import Message, reopen
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import Ask, Head, Lease, Offer, Result, Verdict
from commonweight.runtime.tasks import Change

Call = Callable[[Message], Awaitable[Message]]

_HEARTBEAT_S = 5.0


@dataclass(frozen=True)
class Character:
    """It forges once it has sent `honest_results`. A hoarder takes leases, keeps asking, and never answers."""

    tokens_per_second: float = math.inf
    download_s: float = 0.0
    patch_s: float = 0.0
    groups: int = 4
    honest_results: float = math.inf
    hoards: bool = False


class Node:
    """With `sign`, it encloses results in its requests for work."""

    def __init__(self, call: Call, character: Character, sign: Callable[[Result], bytes] | None = None) -> None:
        self._sign = sign
        self._call = call
        self._character = character
        self._change = Change()
        self._wanted: Cid | None = None
        self._held: Cid | None = None
        self._downloading = self._generating = False
        self._unsettled: dict[Cid, None] = {}
        self._outbox: list[Result] = []
        self._made = self._log_size = 0

    async def run(self) -> None:
        """Until it is banned."""
        while True:
            try:
                if (await self._exchange()).banned:
                    return
            except UnreachableError:
                await asyncio.sleep(1)
            else:
                if (self._downloading or self._generating) and not self._outbox:
                    await self._change.wait(_HEARTBEAT_S)

    async def _exchange(self) -> Offer:
        while len(self._outbox) > (limits.MAX_ASK_RESULTS if self._sign else 0):
            await self._call(self._outbox[0])
            del self._outbox[0]
        turns = 0 if self._generating else self._character.groups * GROUP_SIZE
        held = [self._held] if self._held else []
        wait_s = 0 if self._downloading or self._generating else limits.MAX_WAIT_S
        ask = Ask("none", "float32", turns, 1 << 20, held, [*self._unsettled], self._wanted, wait_s, self._log_size)
        enclosed = tuple(map(self._sign, self._outbox)) if self._sign else ()
        offer = await self._call(replace(ask, results=enclosed, continues=True))
        del self._outbox[: len(enclosed)]
        assert isinstance(offer, Offer)
        for receipt in offer.receipts:
            del self._unsettled[reopen(receipt.verdict, Verdict).message.lease]
        if offer.head:
            self._log_size = reopen(offer.head, Head).message.size
        self._wanted = next(iter(offer.policies), None)
        self._download()
        if offer.leases:
            self._generate({lease.id: lease.message for lease in (reopen(raw, Lease) for raw in offer.leases)})
        return offer

    def _download(self) -> None:
        def finish(policy: Cid | None) -> None:
            self._held, self._downloading = policy, False
            self._download()
            self._change.notify()

        if not self._downloading and self._wanted != self._held:
            self._downloading = True
            seconds = self._character.patch_s if self._held else self._character.download_s
            asyncio.get_running_loop().call_later(seconds, finish, self._wanted)

    def _generate(self, leases: dict[Cid, Lease]) -> None:
        def finish() -> None:
            self._outbox += results
            self._generating = False
            self._change.notify()

        self._unsettled |= dict.fromkeys(leases)
        if self._character.hoards:
            return
        forge = self._made >= self._character.honest_results
        results = [Result(cid, [model.sample(t.seed, forge) for t in lease.turns]) for cid, lease in leases.items()]
        self._made += len(results)
        tokens = sum(len(turn.tokens) // 4 for result in results for turn in result.turns)
        seconds, self._generating = tokens / self._character.tokens_per_second, True
        asyncio.get_running_loop().call_later(seconds, finish)
