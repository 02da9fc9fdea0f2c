"""Runs the user's tools and environments in a process of their own, where any number of calls may be under way.

Unlike a `Worker`, the process outlives a call that runs out of time, since other episodes have their state in it. It
ends itself if it freezes, and the next call starts another.
"""

import asyncio
import faulthandler
import json
import os
import pkgutil
import signal
import socket
import sys
import traceback
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import psutil

from commonweight.environments.agents.tool_calls import ToolError
from commonweight.errors import RewardError, UsageError
from commonweight.runtime.tasks import in_background
from commonweight.runtime.terminal import set_up_process
from commonweight.runtime.workers import exit_with_parent

MAX_LINE_BYTES = 64 << 20

_LOAD_S = 300.0
_FAREWELL_S = 5.0
_FROZEN_S = 5.0  # beyond a call's time limit
_LAST_CALLS_S = 3.0
_TRIES = 3
_ERRORS = {kind.__name__: kind for kind in (ToolError, RewardError, UsageError)}


class _EndedError(Exception):
    def __init__(self, had_begun: bool) -> None:
        self.had_begun = had_begun


@dataclass
class _Pending:
    reply: asyncio.Future[dict[str, Any] | None]
    begun: bool = False


class Host:
    """Calls a service in its process.

    `service` names an async context manager in this package as "module:Class". `description` is what its `describe`
    returns.
    """

    def __init__(self, title: str, timeout_s: float, service: str, *arguments: object) -> None:
        self.title = title
        self._loading = (timeout_s, f"{__package__}.{service}", arguments)
        self._process: _Process | None = None
        self._starting = asyncio.Lock()
        self.description: Any = None

    async def __aenter__(self) -> Self:
        self._process = await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._starting:
            process, self._process = self._process, None
        if process:
            await process.stop()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def request(self, method: str, *arguments: object) -> Any:
        """Call a method, and return or raise what it does. A time-out, or a crash during it, is a `ToolError`."""
        for _ in range(_TRIES):
            try:
                return await (await self._running()).request(method, arguments)
            except _EndedError as ended:
                if ended.had_begun:  # it may have had effects, so it is not made again
                    raise ToolError("It crashed or froze.") from None
        raise RewardError(f"{self.title} keeps crashing or freezing; see the log for where.")

    def notify(self, method: str, *arguments: object) -> None:
        """Call a method without waiting for it. The call is lost if the process has ended."""
        if self._process and not self._process.has_ended:
            self._process.send(method, arguments)

    async def _running(self) -> "_Process":
        async with self._starting:
            if self._process is None:
                raise RewardError(f"{self.title} was shut down.")
            if self._process.has_ended:
                await self._process.stop()
                self._process = await self._start()
            return self._process

    async def _start(self) -> "_Process":
        process = await _Process.spawn()
        try:
            async with asyncio.timeout(_LOAD_S):
                self.description = await process.request("load", self._loading)
        except BaseException as error:
            await process.stop()
            if isinstance(error, TimeoutError | _EndedError):
                fault = "crashed as it loaded" if isinstance(error, _EndedError) else f"took over {_LOAD_S:g} s to load"
                raise UsageError(f"{self.title} {fault}; check that it runs by itself.") from None
            raise
        return process


class _Process:
    """One process of a host, and its calls that await a reply."""

    def __init__(self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        self._process = process
        self.pid = process.pid
        self._writer = writer
        self._numbers = count()
        self._pending: dict[int, _Pending] = {}
        self._reading = asyncio.create_task(self._read(reader))

    @classmethod
    async def spawn(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=MAX_LINE_BYTES)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__, str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,
                stdout=2,  # stdout is for reports
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return cls(process, reader, writer)

    @property
    def has_ended(self) -> bool:
        return self._reading.done()

    def send(self, method: str, arguments: object) -> int:
        number = next(self._numbers)
        self._writer.write(json.dumps([number, method, arguments], default=str).encode() + b"\n")
        return number

    async def request(self, method: str, arguments: object) -> Any:
        number = self.send(method, arguments)
        pending = self._pending[number] = _Pending(asyncio.get_running_loop().create_future())
        try:
            reply = await pending.reply
        finally:
            del self._pending[number]
        if reply is None:
            raise _EndedError(pending.begun)
        if "error" in reply:
            raise _ERRORS[reply["error"]](reply["message"])
        return reply["value"]

    async def stop(self) -> None:
        """End the process and whatever it has started, such as an MCP server, which has a session of its own."""
        descendants = []
        try:
            if not self.has_ended:
                with suppress(psutil.Error, OSError):
                    descendants = psutil.Process(self.pid).children(recursive=True)
                    self._writer.write_eof()
                await asyncio.wait([self._reading], timeout=_FAREWELL_S)
        finally:
            self._writer.transport.abort()  # which ends the reading, and with it the process
            for descendant in descendants:
                with suppress(psutil.Error):
                    descendant.kill()
        await asyncio.wait([self._reading])
        await self._process.wait()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError, ValueError):  # a line that is too long, or that a crash cut short
            while line := await reader.readline():
                reply = json.loads(line)
                if (pending := self._pending.get(reply["number"])) and not pending.reply.done():
                    pending.begun = True
                    if "begun" not in reply:
                        pending.reply.set_result(reply)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for pending in self._pending.values():
            if not pending.reply.done():
                pending.reply.set_result(None)


async def _serve(connection: socket.socket) -> None:
    """Load the service and answer calls until the parent hangs up. This is the process's own side."""
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=MAX_LINE_BYTES)

    def send(number: int, **reply: object) -> None:
        writer.write(json.dumps({"number": number, **reply}).encode() + b"\n")

    async def answer(number: int, work: Awaitable[object]) -> None:
        try:
            send(number, value=await work)
        except (ToolError, RewardError, UsageError) as error:
            send(number, error=type(error).__name__, message=str(error))

    number, _, (timeout_s, target, arguments) = json.loads(await reader.readline())
    service = pkgutil.resolve_name(target)(*arguments)
    async with AsyncExitStack() as stack:

        async def load() -> Any:
            await stack.enter_async_context(service)
            return service.describe()

        async def in_time(number: int, method: str, arguments: list[object]) -> object:
            send(number, begun=True)
            # Not asyncio.timeout, which would wait for code that ignores being cancelled.
            work = asyncio.create_task(getattr(service, method)(*arguments))
            await asyncio.wait([work], timeout=timeout_s)
            if work.cancel():
                raise ToolError(f"It took over {timeout_s:g} s.")
            return work.result()

        await answer(number, load())
        calls: set[asyncio.Task[None]] = set()
        async with in_background(_end_if_frozen(timeout_s + _FROZEN_S)):
            while line := await reader.readline():
                number, method, arguments = json.loads(line)
                calls.add(call := asyncio.create_task(answer(number, in_time(number, method, arguments))))
                call.add_done_callback(calls.discard)
                call.add_done_callback(_end_if_failed)
            if calls:
                await asyncio.wait(calls, timeout=_LAST_CALLS_S)


async def _end_if_frozen(after_s: float) -> None:
    """Exit with a traceback if the loop stalls for `after_s`, even while C code holds the GIL."""
    while True:
        faulthandler.dump_traceback_later(after_s, exit=True)
        await asyncio.sleep(1)


def _end_if_failed(call: asyncio.Task[None]) -> None:
    """Exit if a call failed in an unforeseen way, since the parent would wait for its answer for ever."""
    if call.cancelled() or call.exception():
        if not call.cancelled():
            traceback.print_exception(call.exception())
        os._exit(1)


if __name__ == "__main__":
    exit_with_parent()
    set_up_process()
    parent = socket.socket(fileno=int(sys.argv[1]))
    # A child of the user's that kept it open would hide our end from the parent.
    parent.set_inheritable(False)
    os.register_at_fork(after_in_child=parent.close)
    try:
        with suppress(ConnectionError):
            asyncio.new_event_loop().run_until_complete(_serve(parent))
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)  # without waiting for threads that hang
