"""The Merkle log of RFC 9162, with SHA-256. A proof is its hashes, joined."""

import hashlib
from collections.abc import Callable

from commonweight.protocol.ids import Cid, cid_bytes

HASH_BYTES = 32

# Given a level and an index, the hash of the 2**level leaves that start at index * 2**level.
Subtrees = Callable[[int, int], bytes]


def leaf_hash(data: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + data).digest()


def entry_hash(kind: str, cid: Cid) -> bytes:
    """Hash a log entry. It names its object and does not hold it, so the object can be left out of a copy."""
    return leaf_hash(kind.encode() + b"\x00" + cid_bytes(cid))


def completed_by(leaf: bytes, position: int, subtrees: Subtrees) -> list[bytes]:
    """Return the hashes of the subtrees that end with a new leaf, by level. An append stores only these."""
    hashes = [leaf]
    while position & 1:
        hashes.append(_join(subtrees(len(hashes) - 1, position - 1), hashes[-1]))
        position >>= 1
    return hashes


def root(size: int, subtrees: Subtrees) -> bytes:
    return _range_hash(0, size, subtrees) if size else hashlib.sha256().digest()


def inclusion_proof(position: int, size: int, subtrees: Subtrees) -> bytes:
    return b"".join(_range_hash(*sibling, subtrees) for sibling in _siblings(position, size))


def consistency_proof(old_size: int, size: int, subtrees: Subtrees) -> bytes:
    """Prove that the log of `size` extends that of `old_size`. The proof is empty unless 0 < `old_size` < `size`."""
    if not 0 < old_size < size:
        return b""
    start, siblings = _last_subtree(old_size, size)
    ranges = [(start, old_size), *siblings] if start else siblings
    return b"".join(_range_hash(*each, subtrees) for each in ranges)


def is_included(leaf: bytes, position: int, proof: bytes, size: int, root: bytes) -> bool:
    """Return whether `proof` puts `leaf` at `position` in the log with this `size` and `root`."""
    siblings = _siblings(position, size)
    if not 0 <= position < size or len(proof) != HASH_BYTES * len(siblings):
        return False
    for (start, _), sibling in zip(siblings, _split(proof), strict=True):
        leaf = _join(sibling, leaf) if start < position else _join(leaf, sibling)
    return leaf == root


def is_consistent(old_size: int, old_root: bytes, proof: bytes, size: int, root: bytes) -> bool:
    """Return whether the log of `size` leaves starts with the log of `old_size`."""
    if not 0 < old_size < size:
        return not proof and (old_size == 0 or (old_size, old_root) == (size, root))
    start, siblings = _last_subtree(old_size, size)
    proof = proof if start else old_root + proof
    if len(proof) != HASH_BYTES * (1 + len(siblings)):
        return False
    old = new = proof[:HASH_BYTES]
    for (first, _), sibling in zip(siblings, _split(proof[HASH_BYTES:]), strict=True):
        old, new = (_join(sibling, old), _join(sibling, new)) if first < start else (old, _join(new, sibling))
    return (old, new) == (old_root, root)


class Frontier:
    """Follows a log in O(log n) memory: the newest subtree of each level is enough to append and to find the root."""

    def __init__(self) -> None:
        self.size = 0
        self._newest: list[bytes] = []

    def append(self, leaf: bytes) -> list[bytes]:
        hashes = completed_by(leaf, self.size, self._subtree)
        self._newest[: len(hashes)] = hashes
        self.size += 1
        return hashes

    def root(self) -> bytes:
        return root(self.size, self._subtree)

    def _subtree(self, level: int, _: int) -> bytes:
        return self._newest[level]


def _join(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\x01" + left + right).digest()


def _split(proof: bytes) -> list[bytes]:
    return [proof[start : start + HASH_BYTES] for start in range(0, len(proof), HASH_BYTES)]


def _range_hash(start: int, end: int, subtrees: Subtrees) -> bytes:
    level = (end - start).bit_length() - 1
    left, middle = subtrees(level, start >> level), start + (1 << level)
    return left if middle == end else _join(left, _range_hash(middle, end, subtrees))


def _siblings(position: int, size: int) -> list[tuple[int, int]]:
    """Return the ranges of leaves beside the path from a leaf up to the root."""
    start, end, siblings = 0, size, []
    while end - start > 1:
        middle = start + (1 << (end - start - 1).bit_length() - 1)
        if position < middle:
            siblings.append((middle, end))
            end = middle
        else:
            siblings.append((start, middle))
            start = middle
    return siblings[::-1]


def _last_subtree(old_size: int, size: int) -> tuple[int, list[tuple[int, int]]]:
    """Return where the old log's last whole subtree starts, and the ranges beside its path up to the new root."""
    width = old_size & -old_size
    return old_size - width, _siblings(old_size - 1, size)[width.bit_length() - 1 :]
