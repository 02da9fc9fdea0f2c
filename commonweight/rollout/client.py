"""Feeds turns to an engine's process as they are asked for, so they join the batch that is running.

Importing this does not import torch.

Which engine a node runs. Importing this does not import torch.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from itertools import count
from typing import NamedTuple

from commonweight.errors import CommonweightError, UsageError, WorkerError
from commonweight.model.config import PolicyFiles
from commonweight.model.worker import PolicyWorker
from commonweight.rollout.interface import Advance, EngineInfo, EngineSettings, SampledTurn, TurnRequest
from commonweight.runtime.tasks import Change
from commonweight.runtime.workers import despite_crashes

_ADVANCE_S = 0.25  # the longest that a new turn waits to join, and a finished one to leave
_MAX_FAILURES_IN_A_ROW = 3


ENGINES = ("auto", "transformers", "vllm")

_VLLM_SERIES = "0.33"  # its logits processors and workers change from one series to the next
_INSTALL = "run `pip install '.[vllm]'` in Commonweight's folder"


@dataclass(eq=False)
class _Order:
    policy: PolicyFiles
    unsampled: dict[int, TurnRequest]
    sampled: dict[int, SampledTurn] = field(default_factory=dict)
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)


class EngineClient:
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


class Choice(NamedTuple):
    engine: str
    reason: str


class CannotServeError(CommonweightError):
    """vLLM can't run on this machine, or can't run this model. The transformers engine may."""

    def __init__(self, reason: str, cause: Exception | None = None) -> None:
        detail = " ".join(f"{type(cause).__name__}: {cause}".split())[:300]
        self.reason = f"{reason} ({detail})" if cause else reason
        super().__init__(f"{self.reason}; use --engine transformers, on one device.")


def engine_worker(engine: str, settings: EngineSettings) -> PolicyWorker:
    """`engine` is one of `ENGINES`, or names an `Engine` as "module:Class"."""
    if engine in ENGINES:
        return PolicyWorker("engine", "commonweight.rollout.auto_engine:AutoEngine", settings, engine)
    return PolicyWorker("engine", engine, settings)


async def describe_engine(engine: str, settings: EngineSettings) -> EngineInfo:
    """What a node with these settings would run, and why."""
    async with engine_worker(engine, settings) as worker:
        return await worker.call("describe", returns=EngineInfo)


def installed_vllm() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def choose(wanted: str, device_type: str, tensor_parallel: int, vllm_version: str | None) -> Choice:
    obstacle = _vllm_obstacle(vllm_version)
    if tensor_parallel > 1 and (wanted == "transformers" or (wanted == "auto" and device_type != "cuda")):
        raise UsageError("Only vLLM divides a model, and between CUDA devices; leave out --tensor-parallel.")
    if wanted == "transformers":
        return Choice("transformers", "--engine asks for it")
    if wanted == "vllm" or tensor_parallel > 1:
        flag = "--engine" if wanted == "vllm" else "--tensor-parallel"
        if obstacle:
            raise UsageError(f"{flag} asks for vLLM, but {obstacle}; {_INSTALL}.")
        return Choice("vllm", f"{flag} asks for it")
    if device_type != "cuda":
        return Choice("transformers", "the device is not a CUDA GPU")
    if obstacle:
        return Choice("transformers", f"{obstacle}; to use it, {_INSTALL}")
    return Choice("vllm", "the device is a CUDA GPU, and vLLM is installed")


def _vllm_obstacle(version: str | None) -> str | None:
    if version is None:
        return "vLLM is not installed"
    if not version.startswith(f"{_VLLM_SERIES}."):
        return f"the vLLM installed is {version}, not {_VLLM_SERIES}"
    return None
