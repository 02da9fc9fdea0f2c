"""Numbers the blocks of files that are downloaded together, and keeps sets of them as bitfields."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from random import Random

from commonweight.errors import ProtocolError
from commonweight.protocol.blocks import MAX_BUNDLE_BLOCKS, BundleId
from commonweight.protocol.limits import BLOCK_BYTES
from commonweight.protocol.messages import File, Patch
from commonweight.weights.store import Policy

Bitfield = int  # a set of blocks: bit n is block n

HASH_BYTES = 32


def span(start: int, stop: int) -> Bitfield:
    """Return the blocks from `start` up to, but not including, `stop`."""
    return (1 << stop) - (1 << start)


def bitfield_of(blocks: Iterable[int]) -> Bitfield:
    return sum(1 << block for block in set(blocks))


def random_block(blocks: Bitfield, rng: Random) -> int:
    """Return the first of `blocks` at or after a random place."""
    start = rng.randrange(blocks.bit_length())
    rest = blocks >> start
    return start + (rest & -rest).bit_length() - 1


def bitmap_bytes(count: int) -> int:
    return -(-count // 8)


def to_bitmap(blocks: Bitfield, count: int) -> bytes:
    return blocks.to_bytes(bitmap_bytes(count), "little")


def from_bitmap(bitmap: bytes) -> Bitfield:
    return int.from_bytes(bitmap, "little")


def block_count(file: File) -> int:
    return -(-file.size // BLOCK_BYTES)


def block_size(file: File, index: int) -> int:
    return min(BLOCK_BYTES, file.size - index * BLOCK_BYTES)


def hash_list(file: File) -> File | None:
    """Return the file of `file`'s block hashes. A file of one block has none, as its id is that hash."""
    count = block_count(file)
    return File(file.blocks, HASH_BYTES * count, file.blocks) if count > 1 else None


class Bundle:
    """One download: a policy's shards, or the files of its patch, with their blocks numbered throughout.

    The hash lists come first, and are passed from node to node like any other block.
    """

    def __init__(self, policy: Policy, patch: Patch | None = None) -> None:
        self.id = BundleId(policy.id, patch.base if patch else None)
        self.version = policy.message.version
        self.files = patch.files if patch else policy.message.shards
        self.lists = [each for file in self.files if (each := hash_list(file))]
        self.parts = [*self.lists, *self.files]
        *self._starts, self.blocks = accumulate(map(block_count, self.parts), initial=0)
        if self.blocks > MAX_BUNDLE_BLOCKS:
            raise ProtocolError(f"Policy {self.version} has more than {MAX_BUNDLE_BLOCKS} blocks.")

    def locate(self, block: int) -> tuple[File, int]:
        """Return the file that holds `block`, and the block's index in it."""
        part = bisect_right(self._starts, block) - 1
        return self.parts[part], block - self._starts[part]

    def gather(self, blocks_of: Callable[[File], Bitfield]) -> Bitfield:
        """Join each file's own bitfield into one for the bundle."""
        return sum(blocks_of(part) << start for part, start in zip(self.parts, self._starts, strict=True))
