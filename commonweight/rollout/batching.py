"""Feeds turns to an engine's process as they are asked for, so they join the batch that is running.

Importing this does not import torch.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from commonweight.errors import CommonweightError, WorkerError
from commonweight.rollout.interface import Advance, EngineInfo, PolicyFiles, SampledTurn, TurnRequest
from commonweight.rollout.policy_worker import PolicyWorker
from commonweight.runtime.tasks import Change
from commonweight.runtime.workers import despite_crashes

_ADVANCE_S = 0.25  # the longest that a new turn waits to join, and a finished one to leave
_MAX_FAILURES_IN_A_ROW = 3


@dataclass(eq=False)
class _Order:
    policy: PolicyFiles
    unsampled: dict[int, TurnRequest]
    sampled: dict[int, SampledTurn] = field(default_factory=dict)
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)


class Batching:
    """`info` is the engine's latest, since its room depends on the model. `on_tokens` hears of each few sampled."""

    def __init__(
        self, engine: PolicyWorker, info: EngineInfo, on_tokens: Callable[[int], None] = lambda tokens: None
    ) -> None:
        self.info = info
        self._engine = engine
        self._on_tokens = on_tokens
        self._orders: list[_Order] = []
        self._tickets = count()
        self._started: set[int] = set()
        self._failures = 0
        self._change = Change()

    async def sample(self, policy: PolicyFiles, requests: list[TurnRequest]) -> list[SampledTurn]:
        """One turn for each request. Cancelling takes them out of the batch."""
        if not requests:
            return []
        order = _Order(policy, {next(self._tickets): request for request in requests})
        self._orders.append(order)
        self._change.notify()
        try:
            await order.done
        finally:
            self._orders.remove(order)
        return [turn for _, turn in sorted(order.sampled.items())]

    async def run(self) -> None:
        """The oldest order's policy is served until none wants it. Raises `WorkerError` if the engine keeps failing."""
        while True:
            while not (orders := self._open()):
                await self._change.wait()
            policy = orders[0].policy
            try:
                await despite_crashes(partial(self._serve, policy))
            except CommonweightError as error:
                self._failures += isinstance(error, WorkerError)
                if self._failures == _MAX_FAILURES_IN_A_ROW:
                    raise
                for order in self._open(policy):
                    order.done.set_exception(error)

    async def _serve(self, policy: PolicyFiles) -> None:
        await self._engine.hold(policy)
        self.info = await self._engine.call("describe", returns=EngineInfo)
        await self._drop(self._started)  # after a failure, every turn starts again
        while True:
            wanted = {ticket: request for order in self._open(policy) for ticket, request in order.unsampled.items()}
            await self._drop(self._started - wanted.keys())
            if not wanted:
                return
            if new := {ticket: request for ticket, request in wanted.items() if ticket not in self._started}:
                self._started |= new.keys()
                await self._engine.call("start", new)
            self._hand_out(await self._engine.call("advance", _ADVANCE_S, returns=Advance))

    def _hand_out(self, advance: Advance) -> None:
        self._on_tokens(advance.tokens)
        self._started -= advance.finished.keys()
        for order in self._open():
            for ticket in order.unsampled.keys() & advance.finished.keys():
                del order.unsampled[ticket]
                order.sampled[ticket] = advance.finished[ticket]
            if not order.unsampled:
                self._failures = 0
                order.done.set_result(None)

    async def _drop(self, tickets: set[int]) -> None:
        if tickets:
            await self._engine.call("drop", sorted(tickets))
            self._started = self._started - tickets

    def _open(self, policy: PolicyFiles | None = None) -> list[_Order]:
        return [order for order in self._orders if not order.done.done() and policy in (None, order.policy)]
