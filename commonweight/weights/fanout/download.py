"""Makes the requests that a `Picker` plans, and tells it how they end."""

import asyncio
import logging
from collections.abc import Callable
from random import Random

from commonweight.errors import CommonweightError, ProtocolError, UnreachableError
from commonweight.protocol.messages import File
from commonweight.runtime.tasks import Change, now, task_group
from commonweight.runtime.terminal import Progress
from commonweight.weights.fanout.blocksets import BlockSet
from commonweight.weights.fanout.bundle import Bundle, block_size
from commonweight.weights.fanout.exchange import Exchange, GoneError
from commonweight.weights.fanout.picking import ORIGIN, SEEK, TICK_S, Picker, Request
from commonweight.weights.fanout.shelf import Shelf

_STUCK_S = 300.0

log = logging.getLogger(__name__)


class OutdatedError(CommonweightError):
    """A download was put aside, since the peers have moved on to a newer policy."""


def never() -> bool:
    return False


async def download(bundle: Bundle, exchange: Exchange, shelf: Shelf, is_outdated: Callable[[], bool] = never) -> None:
    """Return once the bundle's files are in the store. What has arrived is kept however this ends."""
    exchange.offer(bundle)
    for stage in (bundle.lists, bundle.files):
        files = [file for file in stage if not await shelf.is_whole(file)]
        for file in files:
            await shelf.begin(file)
        await _Download(bundle, set(files), exchange, shelf).run(is_outdated)
        for file in files:
            await shelf.finish(file)


class _Download:
    def __init__(self, bundle: Bundle, files: set[File], exchange: Exchange, shelf: Shelf) -> None:
        missing = bundle.gather(lambda file: shelf.lacking(file) if file in files else 0)
        self._bundle = bundle
        self._exchange = exchange
        self._shelf = shelf
        self._picker = Picker(missing, exchange.neighbours, exchange.has_ticket_for(bundle), Random(), now())
        self._progress = Progress("Downloading", missing.bit_count())
        self._progressed_at = now()
        self._event = Change()
        self._tasks: dict[Request, asyncio.Task[None]] = {}

    async def run(self, is_outdated: Callable[[], bool]) -> None:
        picker = self._picker
        async with task_group() as group:
            while picker.missing:
                if picker.is_starved(now()) and is_outdated():
                    raise OutdatedError(f"Policy {self._bundle.version} is no longer the one wanted.")
                if now() - self._progressed_at > _STUCK_S:
                    raise UnreachableError(f"No block of policy {self._bundle.version} came for {_STUCK_S:g} s.")
                for request in picker.plan(now()):
                    self._tasks[request] = group.create_task(self._make(request))
                self._cancel_closed()
                await self._event.wait(TICK_S)
            for task in self._tasks.values():
                task.cancel()

    def _cancel_closed(self) -> None:
        """Called after each change to the picker, so no request is ever reported after it was closed."""
        for request in self._tasks.keys() - self._picker.open.keys():
            if (task := self._tasks.pop(request)) is not asyncio.current_task():
                task.cancel()

    async def _make(self, request: Request) -> None:
        try:
            if request == SEEK:
                await self._seek()
            elif request.source == ORIGIN:
                await self._fetch(request)
            else:
                await self._pull(request)
        except GoneError:
            raise
        except UnreachableError as error:
            log.debug("%s", error)
            self._picker.on_failure(request, now())
        self._cancel_closed()
        self._event.notify()

    async def _seek(self) -> None:
        try:
            leads = await self._exchange.seek(self._bundle, self._picker.need)
        except ProtocolError as error:
            raise UnreachableError(str(error)) from None  # the origin may serve us all the same
        self._picker.on_leads([contact.peer for contact in leads.peers], leads.blocks, leads.retry_s, now())

    async def _fetch(self, request: Request) -> None:
        assert request.block is not None
        file, index = self._bundle.locate(request.block)
        if not self._keep(request, 0, await self._exchange.fetch(file.id, index, block_size(file, index))):
            raise ProtocolError(f"Block {index} of {file.id} came from the coordinator with the wrong hash.")

    async def _pull(self, request: Request) -> None:
        seen = self._picker.held_by.get(request.source, 0).bit_count()
        try:
            held, block = await self._exchange.pull(request.source, self._bundle, request.block, seen)
            if not block:
                self._picker.on_answer(request, held, now())
            elif not self._keep(request, held, block):
                raise ProtocolError("Its block has the wrong hash.")
        except ProtocolError as error:
            log.warning("Taking no more blocks from %s. %s", request.source, error)
            self._picker.on_lie(request)

    def _keep(self, request: Request, held: BlockSet, block: bytes) -> bool:
        assert request.block is not None
        if is_right := self._shelf.add(*self._bundle.locate(request.block), block):
            self._picker.on_block(request, held, now())
            self._progress.advance()
            self._progressed_at = now()
        return is_right
