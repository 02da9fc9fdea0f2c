"""Lossless patches between two safetensors shards that have the same header.

A patch is a safetensors file with one U8 tensor, "records". Its metadata has `format`, `version` and `layout`, the
SHA-256 of the shards' header. The shards' data is read as little-endian 16-bit words whatever its types, with a zero
after an odd last byte, and each chunk of `CHUNK_WORDS` has one record (see `patch_codec`).

A patch does not name its base: the caller checks the result against its content id.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from commonweight.errors import ProtocolError, VersionError
from commonweight.weights import patch_codec
from commonweight.weights.safetensors_header import Header, read_header

FORMAT = "commonweight-patch"
VERSION = "1"
CHUNK_WORDS = 1 << 20

_HEADER_BYTES = 248  # room for any size, so that the header can be written last


def make_patch(old: Path, new: Path, patch: Path) -> None:
    """Raises `ValueError` if the shards' headers differ."""
    with old.open("rb") as old_file, new.open("rb") as new_file, _whole_or_absent(patch) as output:
        header = read_header(old_file, f"Shard {old.name}")
        if read_header(new_file, f"Shard {new.name}").raw != header.raw:
            raise ValueError(f"{old} and {new} are laid out differently.")
        output.seek(8 + _HEADER_BYTES)
        pairs = zip(_chunks(old_file, header), _chunks(new_file, header), strict=True)
        size = sum(output.write(patch_codec.encode(*pair)) for pair in pairs)
        entries = {
            "__metadata__": {"format": FORMAT, "version": VERSION, "layout": _layout(header)},
            "records": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        }
        output.seek(0)
        output.write(_HEADER_BYTES.to_bytes(8, "little"))
        output.write(json.dumps(entries, separators=(",", ":")).encode().ljust(_HEADER_BYTES))


def apply_patch(old: Path, patch: Path, new: Path) -> None:
    """Raises `ProtocolError`, and leaves `new` as it was, if either file is malformed."""
    with old.open("rb") as old_file, patch.open("rb") as patch_file, _whole_or_absent(new) as output:
        header = read_header(old_file, f"Shard {old.name}")
        _check_metadata(read_header(patch_file, "The patch").metadata, header)
        output.write(header.raw)
        for words in _chunks(old_file, header):
            patch_codec.apply(words, patch_file)
            output.write(words.data)
        output.truncate(len(header.raw) + header.data_bytes)  # an odd last byte was padded
        if patch_file.read(1):
            raise ProtocolError("The patch goes on past the end of its shard.")


def _check_metadata(metadata: dict[str, str], shard: Header) -> None:
    if metadata.get("format") != FORMAT:
        raise ProtocolError("The file is not a Commonweight patch.")
    if (version := metadata.get("version", "")) != VERSION:
        raise VersionError(f"The patch has format version {version[:20]!r}, not {VERSION}; upgrade Commonweight.")
    if metadata.get("layout") != _layout(shard):
        raise ProtocolError("The patch is for a shard with another layout.")


def _layout(header: Header) -> str:
    return hashlib.sha256(header.raw).hexdigest()


def _chunks(file: BinaryIO, header: Header) -> Iterator[patch_codec.Words]:
    """Each chunk is overwritten by the next."""
    buffer = np.empty(CHUNK_WORDS, "<u2")
    for start in range(0, header.data_bytes, buffer.nbytes):
        size = min(buffer.nbytes, header.data_bytes - start)
        words = buffer[: (size + 1) // 2]
        words[-1] = 0
        if file.readinto(words.data) != size:  # type: ignore[attr-defined]
            raise ProtocolError("A shard changed size while it was being read.")
        yield words


@contextmanager
def _whole_or_absent(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".partial-{path.name}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
