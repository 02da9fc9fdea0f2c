"""Ctrl-C, SIGTERM and a closed terminal all mean the same: stop, and leave no child behind."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager


class Shutdown:
    """The first signal goes to whoever asked to stop gracefully. Otherwise it cancels the main task."""

    def __init__(self, main: asyncio.Task[object]) -> None:
        self._main = main
        self._handler: Callable[[], bool] | None = None
        self.requested = False

    @contextmanager
    def gracefully(self, handler: Callable[[], bool]) -> Iterator[None]:
        """`handler` returns whether it has set a stop going."""
        self._handler = handler
        try:
            yield
        finally:
            self._handler = None

    def request(self) -> None:
        first, self.requested = not self.requested, True
        if not (first and self._handler and self._handler()) and not self._main.cancelling():
            self._main.cancel()


def run_until_stopped(main: Callable[[Shutdown], Awaitable[None]]) -> bool:
    """Whether `main` ran to its end."""

    async def supervise() -> bool:
        task = asyncio.current_task()
        assert task
        shutdown = Shutdown(task)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup asks to ignore it
                asyncio.get_running_loop().add_signal_handler(number, shutdown.request)
        try:
            await main(shutdown)
        except asyncio.CancelledError:
            if not shutdown.requested:
                raise
        return not shutdown.requested

    return asyncio.run(supervise())
