"""Starts and stops the parts of an environment that hold processes, and replaces processes that leak memory."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Generic, Protocol, Self, TypeVar

import psutil

from commonweight.errors import CommonweightError

LEAK_ALLOWANCE_BYTES = 1 << 30
LOADING_S = 60.0

log = logging.getLogger(__name__)


class Managed:
    """An async context manager that calls `_start` on entry, and unwinds its stack on exit or if `_start` fails."""

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            self.__stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.__stack.aclose()

    async def _start(self, stack: AsyncExitStack) -> None:
        """Start what is needed, and push its clean-up on `stack`."""


class LeakDetector:
    """Tells when a process holds twice the memory that it needs, and `LEAK_ALLOWANCE_BYTES` more.

    It needs what it held at the first look, and its largest single growth: between two looks, or within the first
    `LOADING_S` of one call. Code that loads a model at its tenth call grows once, and would only load it again.
    """

    def __init__(self, title: str) -> None:
        self._title = title
        self._pid: int | None = None
        self._last = 0
        self._calls: dict[object, tuple[float, int]] = {}  # under way: when each began, and what was held then

    @contextmanager
    def during_call(self) -> Iterator[None]:
        """Mark a call that others may overlap, so that their looks don't cut its growth into pieces."""
        self._calls[call := object()] = time.monotonic(), self._last
        try:
            yield
        finally:
            self._calls.pop(call, None)

    def has_leaked(self, pid: int | None) -> bool:
        """Look at process `pid`, with the children that it had at the first look. Another `pid` starts afresh."""
        if pid is None:
            return False
        if pid != self._pid:
            self._pid, self._processes = pid, list[psutil.Process]()
            with suppress(psutil.Error):
                self._processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            self._first, self._largest_growth = self._resident_bytes(), 0
            self._last, self._calls = self._first, {}
        held, since = self._resident_bytes(), time.monotonic() - LOADING_S
        before = min([self._last, *(then for began, then in self._calls.values() if began > since)])
        self._last, self._largest_growth = held, max(self._largest_growth, held - before)
        if held <= 2 * (self._first + self._largest_growth) + LEAK_ALLOWANCE_BYTES:
            return False
        log.warning("%s has grown from %d to %d MB; replacing its process.", self._title, self._first / 1e6, held / 1e6)
        self._pid = None
        return True

    def _resident_bytes(self) -> int:
        """Return the memory held, without that of mapped files, which the kernel can take back."""
        total = 0
        for process in self._processes:
            with suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)  # macOS doesn't tell
        return total


class _Server(Protocol):
    @property
    def pid(self) -> int | None: ...

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, *_: object) -> None: ...


S = TypeVar("S", bound=_Server)


class Recycled(Managed, Generic[S]):
    """Keeps a server that many calls or episodes share, and replaces it with a new `make()` when it leaks.

    The old one runs on until its users are done, since episodes have their state in it.
    """

    def __init__(self, title: str, make: Callable[[], S]) -> None:
        self.title = title
        self.current = make()
        self._make = make
        self._leaks = LeakDetector(title)
        self._users = Counter[S]()  # of each server that runs
        self._replacing = asyncio.Lock()

    async def _start(self, stack: AsyncExitStack) -> None:
        await self._switch_to(self.current)
        stack.push_async_callback(self._stop_all)

    @asynccontextmanager
    async def use(self) -> AsyncIterator[S]:
        """Give the current server, which runs at least until the block ends."""
        async with self._replacing:
            if self._leaks.has_leaked((old := self.current).pid):
                try:
                    await self._switch_to(self._make())
                except CommonweightError as error:  # the old one may hold a port, say
                    log.warning("%s keeps its process, as no other would start. %s", self.title, error)
                await self._stop_if_retired(old)
            self._users[server := self.current] += 1
        try:
            with self._leaks.during_call():
                yield server
        finally:
            if server in self._users:  # or else all have been stopped
                self._users[server] -= 1
                await self._stop_if_retired(server)

    async def _switch_to(self, server: S) -> None:
        await server.__aenter__()
        self.current, self._users[server] = server, 0

    async def _stop_if_retired(self, server: S) -> None:
        if server is not self.current and self._users.get(server) == 0:
            del self._users[server]
            await server.__aexit__()

    async def _stop_all(self) -> None:
        async with self._replacing:
            while self._users:
                await self._users.popitem()[0].__aexit__()
