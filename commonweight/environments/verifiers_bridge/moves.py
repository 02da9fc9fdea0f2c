"""What passes between an episode in the worker and its `Sampler`, as JSON lines on a socket of their own."""

import asyncio
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")

MAX_LINE_BYTES = 256 << 20


class Start(Struct):
    task: dict[str, Any]
    tokenizer: str


class Prompt(Struct, tag=True):
    """All the episode's ids so far. The reply is a `Sampled`."""

    tokens: list[int]


class Sampled(Struct):
    """`tokens` is empty if the episode has no room for another turn."""

    tokens: list[int]
    stopped: bool = False


class Scored(Struct, tag=True):
    reward: float
    parts: dict[str, float]


class Failed(Struct, tag=True):
    reason: str


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: Struct) -> None:
        self._writer.write(msgspec.json.encode(message) + b"\n")

    async def receive(self, kind: type[T] | Any) -> T:
        """Raises `EOFError` or `OSError` if the other side has gone."""
        return msgspec.json.decode(await self._reader.readuntil(), type=kind)

    def close(self) -> None:
        self._writer.close()
