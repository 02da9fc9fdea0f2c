"""Patches: the whole file, its header's values, and a record with its compression taken off."""

import io
import json
import struct
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import zstandard
from msgspec.msgpack import encode

from commonweight.weights import patch_codec
from commonweight.weights.patches import apply_chain, make_patch
from fuzz.targets.harness import Target, unpack

_RECORD = struct.Struct("<BII")
_OLD = (np.random.default_rng(0).normal(size=301).astype("<f4").view("<u4") >> 16).astype("<u2")
_NEW = _OLD + np.random.default_rng(1).choice([0, 0, 1, 65535, 300], len(_OLD)).astype("<u2")


def _check_patch_file(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        old, patch, new = (Path(folder, name) for name in ("old", "patch", "new"))
        safetensors.numpy.save_file({"weight": _OLD}, old)
        patch.write_bytes(data)
        apply_chain(old, [patch], new)
        assert new.stat().st_size == old.stat().st_size


def _check_patch_parts(data: bytes) -> None:
    header, records = unpack(data, tuple[object, bytes])
    text = json.dumps(header, default=repr, skipkeys=True).encode()
    _check_patch_file(len(text).to_bytes(8, "little") + text + records)


def _check_patch_record(data: bytes) -> None:
    cutoff, count, body = unpack(data, tuple[int, int, bytes])
    frame = zstandard.compress(body)
    patch_codec.apply(_OLD.copy(), io.BytesIO(_RECORD.pack(cutoff % 2**8, count % 2**32, len(frame)) + frame))


def _targets() -> list[Target]:
    with tempfile.TemporaryDirectory() as folder:
        old, new, path = (Path(folder, name) for name in ("old", "new", "patch"))
        safetensors.numpy.save_file({"weight": _OLD}, old)
        safetensors.numpy.save_file({"weight": _NEW}, new)
        make_patch(old, new, path)
        patch = path.read_bytes()
    end = 8 + int.from_bytes(patch[:8], "little")
    record = patch_codec.encode(_OLD, _NEW)
    cutoff, count, _ = _RECORD.unpack_from(record)
    return [
        Target("patch file", _check_patch_file, patch),
        Target("patch header", _check_patch_parts, encode([json.loads(patch[8:end]), patch[end:]])),
        Target("patch record", _check_patch_record, encode([cutoff, count, zstandard.decompress(record[9:])])),
    ]


TARGETS = _targets()
