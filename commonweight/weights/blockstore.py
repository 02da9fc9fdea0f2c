"""Tracks which blocks of which files a node holds, and checks each against its hash."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Collection

from commonweight.errors import ProtocolError
from commonweight.protocol.ids import Cid, content_id
from commonweight.protocol.limits import BLOCK_BYTES
from commonweight.protocol.messages import File
from commonweight.runtime.tasks import Change
from commonweight.weights.bundle import HASH_BYTES, Bitfield, bitfield_of, block_count, block_size, hash_list, span
from commonweight.weights.patches import apply_chain
from commonweight.weights.store import Store, file_id, read_block

log = logging.getLogger(__name__)


class BlockStore:
    """A `Store` seen block by block. A block counts as held, and is served, only once this process checked it."""

    def __init__(self, store: Store) -> None:
        self.changed = Change()
        self._store = store
        self._whole: set[Cid] = set()
        self._unfinished: dict[Cid, Bitfield] = {}

    def held(self, file: File) -> Bitfield:
        everything = span(0, block_count(file))
        return everything if file.id in self._whole else everything & self._unfinished.get(file.id, 0)

    def lacking(self, file: File) -> Bitfield:
        return span(0, block_count(file)) & ~self.held(file)

    def has_place_for(self, file: File) -> bool:
        """Return whether the file is on disk, whole or unfinished."""
        return self._store.holds([file]) or self._store.unfinished_path(file.id).exists()

    def bytes_on_disk(self, file: File) -> int:
        """Estimate how much of the file has arrived, without reading it."""
        if self._store.holds([file]):
            return file.size
        path = self._store.unfinished_path(file.id)
        return min(512 * path.stat().st_blocks, file.size) if path.exists() else 0

    def read(self, file: File, index: int) -> bytes:
        """Return a block, or no bytes if it is not held."""
        if not self.held(file) >> index & 1:
            return b""
        # In this order, since another thread may be moving the file into the store.
        return read_block(self._store.unfinished_path(file.id), index) or self._store.read_block(file.id, index)

    async def is_whole(self, file: File) -> bool:
        """Return whether the file is whole. One from before this process is hashed, and if damaged is unfinished."""
        path = self._store.path(file.id)
        if not path.exists():
            self._whole.discard(file.id)
        elif file.id not in self._whole:
            if await asyncio.to_thread(file_id, path) == file.id:
                self._note_whole(file)
            else:
                log.warning("%s was damaged on this disk, and will be mended.", path)
                path.replace(self._store.unfinished_path(file.id))
        return file.id in self._whole

    async def begin(self, file: File) -> None:
        """Make a place for the file, or find the good blocks of an earlier attempt. Its hash list must be whole."""
        if file.id in self._unfinished:
            return
        path = self._store.unfinished_path(file.id)
        is_resumed = path.exists()
        path.touch()
        os.truncate(path, file.size)
        self._unfinished[file.id] = await asyncio.to_thread(self._good_blocks, file) if is_resumed else 0
        self.changed.notify()

    def add(self, file: File, index: int, block: bytes) -> bool:
        """Write a block if it has the right hash, and return whether it had."""
        if not self._is_right(file, index, block):
            return False
        with self._store.unfinished_path(file.id).open("r+b") as output:
            output.seek(index * BLOCK_BYTES)
            output.write(block)
        self._unfinished[file.id] |= 1 << index
        self.changed.notify()
        return True

    async def finish(self, file: File) -> None:
        """Move a file whose blocks have all arrived into the store. Raises `ProtocolError` if its id is wrong."""
        if file.id not in self._whole and not await self._admit(file):
            del self._unfinished[file.id]  # so that a second attempt looks at the disk again
            raise ProtocolError(f"The blocks of {file.id} don't add up to that id.")

    async def derive(self, old: File, patches: list[File], new: File) -> None:
        """Patch `old` into `new`. An unfinished `old` is used up, and leaves `new` with the same holes."""
        store, target = self._store, self._store.unfinished_path(new.id)
        if await self.is_whole(old):
            await asyncio.to_thread(apply_chain, store.path(old.id), store.paths(patches), target)
            if not await self._admit(new):
                raise ProtocolError("A patch gave a shard with the wrong id.")
        elif self.has_place_for(old) and (not (hashes := hash_list(old)) or await self.is_whole(hashes)):
            await self.begin(old)
            held, source = self._unfinished.pop(old.id), store.unfinished_path(old.id)
            holes = {index for index in range(block_count(old)) if not held >> index & 1}
            await asyncio.to_thread(apply_chain, source, store.paths(patches), target, holes)
            source.unlink()

    def keep_only(self, cids: Collection[Cid]) -> None:
        self._whole.intersection_update(cids)
        self._unfinished = {cid: held for cid, held in self._unfinished.items() if cid in cids}
        self._store.keep_only(cids)

    async def _admit(self, file: File) -> bool:
        if is_whole := await asyncio.to_thread(self._store.admit, file.id):
            self._note_whole(file)
        return is_whole

    def _note_whole(self, file: File) -> None:
        self._whole.add(file.id)
        self._unfinished.pop(file.id, None)
        self.changed.notify()

    def _good_blocks(self, file: File) -> Bitfield:
        path = self._store.unfinished_path(file.id)
        return bitfield_of(i for i in range(block_count(file)) if self._is_right(file, i, read_block(path, i)))

    def _is_right(self, file: File, index: int, block: bytes) -> bool:
        if len(block) != block_size(file, index):
            return False
        if not hash_list(file):
            return content_id(block) == file.id
        with self._store.path(file.blocks).open("rb") as hashes:
            return hashlib.sha256(block).digest() == os.pread(hashes.fileno(), HASH_BYTES, index * HASH_BYTES)
