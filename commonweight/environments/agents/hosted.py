"""The process behind a `Host`. Requests and replies are lines of JSON, and it ends when its parent's side closes."""

import asyncio
import faulthandler
import json
import os
import pkgutil
import socket
import sys
import traceback
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from typing import Any

from commonweight.environments.agents.host import MAX_LINE_BYTES
from commonweight.environments.agents.toolbox import ToolError
from commonweight.errors import RewardError, UsageError
from commonweight.runtime.tasks import in_background
from commonweight.runtime.terminal import set_up_process
from commonweight.runtime.workers import exit_with_parent

_FROZEN_S = 5.0  # beyond a call's time limit
_LAST_CALLS_S = 3.0


async def serve(connection: socket.socket) -> None:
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
    """Works even while C code holds the GIL, and shows where."""
    while True:
        faulthandler.dump_traceback_later(after_s, exit=True)
        await asyncio.sleep(1)


def _end_if_failed(call: asyncio.Task[None]) -> None:
    """A call that nobody will answer must not be waited for."""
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
            asyncio.new_event_loop().run_until_complete(serve(parent))
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)  # without waiting for threads that hang
