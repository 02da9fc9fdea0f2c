"""Sets of block numbers, as the bits of an integer."""

from collections.abc import Iterable
from random import Random

BlockSet = int


def span(start: int, stop: int) -> BlockSet:
    return (1 << stop) - (1 << start)


def set_of(blocks: Iterable[int]) -> BlockSet:
    return sum(1 << block for block in set(blocks))


def any_of(blocks: BlockSet, rng: Random) -> int:
    """The first member at or after a random place."""
    start = rng.randrange(blocks.bit_length())
    rest = blocks >> start
    return start + (rest & -rest).bit_length() - 1


def bitmap_bytes(count: int) -> int:
    return -(-count // 8)


def to_bitmap(blocks: BlockSet, count: int) -> bytes:
    return blocks.to_bytes(bitmap_bytes(count), "little")


def from_bitmap(bitmap: bytes) -> BlockSet:
    return int.from_bytes(bitmap, "little")
