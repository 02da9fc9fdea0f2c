"""Starts and stops the parts of an environment that hold processes or connections."""

from contextlib import AsyncExitStack
from typing import Self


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
