"""Brings a policy into a store over a transport that is not trusted. Every block is checked before it is kept."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import pairwise

from commonweight.errors import CommonweightError, ProtocolError, UnreachableError
from commonweight.protocol.envelope import verify
from commonweight.protocol.ids import Cid, PeerId, content_id
from commonweight.protocol.limits import BLOCK_BYTES
from commonweight.protocol.messages import FULL_WEIGHTS, File, Manifest, Patch
from commonweight.runtime.tasks import run_together
from commonweight.runtime.terminal import Progress, human_bytes
from commonweight.weights.patches import apply_patch
from commonweight.weights.store import Policy, Store

FetchBlock = Callable[[Cid, int], Awaitable[bytes]]

_PARALLEL_BLOCKS = 4
_MAX_CHAIN = 64
_HASH_BYTES = 32

log = logging.getLogger(__name__)


class Follower:
    def __init__(self, store: Store, fetch_block: FetchBlock, run: Cid, coordinator: PeerId) -> None:
        self._store = store
        self._fetch_block = fetch_block
        self._run = run
        self._coordinator = coordinator

    async def manifest(self, cid: Cid) -> Policy:
        held = self._store.read_block(cid, 0)
        policy = verify(held or await self._small_file(cid), self._run, self._coordinator, Manifest)
        if policy.message.kind != FULL_WEIGHTS:
            raise CommonweightError(f"This run's weights are of kind {policy.message.kind!r}; upgrade Commonweight.")
        if not held:
            self._store.put(policy.raw)
        return policy

    async def fetch(self, manifest: Manifest) -> None:
        """Return once the shards are in the store: by patches if those are smaller, or else whole."""
        try:
            on_the_way: set[Cid] = set()  # shards that only lead to the next ones, and must not fill the disk
            for base, patch, target in await self._patch_chain(manifest):
                new = {shard.id for shard in target.shards if not self._store.holds([shard])}
                await self._apply(base, patch, target)
                passed = on_the_way - {shard.id for shard in target.shards}
                self._store.remove(passed)
                on_the_way = on_the_way - passed | new
        except ProtocolError as error:
            log.warning("%s Downloading the whole policy instead.", error)
        if missing := [shard for shard in manifest.shards if not self._store.holds([shard])]:
            log.info("Downloading the policy of step %d (%s)", manifest.step, human_bytes(_size(missing)))
            await self._download(missing)

    async def fetch_past(self, manifest: Manifest) -> None:
        """For a policy whose shards may be pruned: the first of its chain, then every patch. Only its own are kept."""
        with suppress(UnreachableError):
            await self._download(manifest.shards)
            return
        chain = [manifest]
        while chain[-1].patches:
            base = (await self.manifest(chain[-1].patches[0].base)).message
            if base.version >= chain[-1].version:
                raise ProtocolError(f"The patch to policy {chain[-1].version} is not from an earlier one.")
            chain.append(base)
        await self._download(chain[-1].shards)
        for base, target in pairwise(reversed(chain)):
            await self._apply(base, target.patches[0], target)
            self._store.keep_only({shard.id for shard in target.shards})

    def keep_only(self, policies: Iterable[Policy]) -> None:
        self._store.keep_only({cid for p in policies for cid in (p.id, *(shard.id for shard in p.message.shards))})

    async def _patch_chain(self, manifest: Manifest) -> list[tuple[Manifest, Patch, Manifest]]:
        """From a policy that we hold up to `manifest`. Empty if there is no such chain smaller than the shards."""
        chain: list[tuple[Manifest, Patch, Manifest]] = []
        bytes_left = _size(manifest.shards)
        while not self._store.holds(manifest.shards):
            if not manifest.patches or len(chain) == _MAX_CHAIN:
                return []
            patch = manifest.patches[0]
            bytes_left -= _size(patch.files)
            if bytes_left <= 0:
                return []
            base = (await self.manifest(patch.base)).message
            chain.append((base, patch, manifest))
            manifest = base
        return chain[::-1]

    async def _apply(self, base: Manifest, patch: Patch, target: Manifest) -> None:
        if not len(base.shards) == len(patch.files) == len(target.shards):
            raise ProtocolError(f"The patch to policy {target.version} does not fit its shards.")
        await self._download(patch.files)
        self._require_space(_size(target.shards))
        for old, difference, new in zip(base.shards, patch.files, target.shards, strict=True):
            path = self._store.unfinished_path(new.id)
            await asyncio.to_thread(apply_patch, self._store.path(old.id), self._store.path(difference.id), path)
            if not await asyncio.to_thread(self._store.admit, path, new.id):
                raise ProtocolError(f"The patch to policy {target.version} gave a shard with the wrong id.")

    async def _download(self, files: list[File]) -> None:
        self._require_space(_size(files))
        progress = Progress("Downloading", _size(files))
        for file in files:
            if not self._store.holds([file]):
                await self._download_file(file, progress)

    async def _download_file(self, file: File, progress: Progress) -> None:
        hashes = await self._small_file(file.blocks)
        offsets = range(0, file.size, BLOCK_BYTES)
        if len(hashes) != _HASH_BYTES * len(offsets):
            raise ProtocolError(f"The list of blocks of {file.id} does not fit its size.")
        blocks = enumerate(offsets)
        path = self._store.unfinished_path(file.id)

        async def fetch_remaining(descriptor: int) -> None:
            for index, offset in blocks:
                expected = hashes[index * _HASH_BYTES : (index + 1) * _HASH_BYTES]
                size = min(BLOCK_BYTES, file.size - offset)
                # An earlier attempt may have left this block.
                if hashlib.sha256(os.pread(descriptor, size, offset)).digest() != expected:
                    block = await self._block(file.id, index)
                    if len(block) != size or hashlib.sha256(block).digest() != expected:
                        raise ProtocolError(f"Block {index} of {file.id} has the wrong hash.")
                    os.pwrite(descriptor, block, offset)
                progress.advance(size)

        path.touch()
        with path.open("r+b") as partial:
            await run_together(*(fetch_remaining(partial.fileno()) for _ in range(_PARALLEL_BLOCKS)))
        if not await asyncio.to_thread(self._store.admit, path, file.id):
            raise ProtocolError(f"The blocks of {file.id} don't add up to that id.")

    async def _small_file(self, cid: Cid) -> bytes:
        data = await self._block(cid, 0)
        if content_id(data) != cid:
            raise ProtocolError(f"The file sent as {cid} has another id.")
        return data

    async def _block(self, cid: Cid, index: int) -> bytes:
        block = await self._fetch_block(cid, index)
        if not block:
            raise UnreachableError(f"The peer no longer holds {cid}.")
        return block

    def _require_space(self, size: int) -> None:
        if size > (free := self._store.free_bytes()):
            raise CommonweightError(
                f"The weights need {human_bytes(size)} and the disk has {human_bytes(free)} free; "
                "make room, or choose a home on another disk."
            )


def _size(files: Iterable[File]) -> int:
    return sum(file.size for file in files)
