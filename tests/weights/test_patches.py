import json
import struct
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from commonweight.errors import ProtocolError, VersionError
from commonweight.protocol.limits import BLOCK_BYTES
from commonweight.weights.patches import MAX_AT_ONCE, apply_chain, make_patch
from commonweight.weights.safetensors_header import read_header

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
# Signed zeros, subnormals, infinities and NaNs, beside any other word.
words = st.sampled_from([0, 0x8000, 1, 0x8001, 0x7F80, 0xFF80, 0x7FC0, 0x7FFF, 0xFFFF]) | st.integers(0, 0xFFFF)


def container(entries: object, data: bytes) -> bytes:
    header = json.dumps(entries).encode().ljust(64)
    return struct.pack("<Q", len(header)) + header + data


def tensor(dtype: str, shape: list[int], start: int, end: int) -> dict:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def shard(values) -> bytes:
    array = np.asarray(values, "<u2")
    return container({"w": tensor("BF16", [len(array)], 0, array.nbytes)}, array.tobytes())


class Files:
    def __init__(self, folder: Path) -> None:
        self.old, self.new, self.patch, self.result = (folder / name for name in ("old", "new", "patch", "result"))

    def round_trip(self, old: bytes, new: bytes) -> bytes:
        self.old.write_bytes(old)
        self.new.write_bytes(new)
        make_patch(self.old, self.new, self.patch)
        apply_chain(self.old, [self.patch], self.result)
        assert self.result.read_bytes() == new
        self.result.unlink()
        return self.patch.read_bytes()

    def apply(self, records: bytes, **metadata: str) -> bytes:
        """Applies handmade records to the last round trip's old shard."""
        with safetensors.safe_open(self.patch, "numpy") as file:
            entries = {
                "__metadata__": file.metadata() | metadata,
                "records": tensor("U8", [len(records)], 0, len(records)),
            }
        self.patch.write_bytes(container(entries, records))
        apply_chain(self.old, [self.patch], self.result)
        return self.result.read_bytes()


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def record(cutoff: int, count: int, body: bytes) -> bytes:
    frame = zstandard.compress(body)
    return struct.pack("<BII", cutoff, count, len(frame)) + frame


def adam_like_step(count: int, learning_rate: float) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    master = 0.15 * random.standard_normal(count, np.float32)
    stepped = master + 0.3 * learning_rate * random.standard_normal(count, np.float32)
    old, new = (((each.view(np.uint32) + 0x8000) >> 16).astype(np.uint16) for each in (master, stepped))
    return old, new


@seeded
@given(st.lists(st.tuples(words, st.none() | words), max_size=200))
def test_any_words_survive(tmp_path_factory, pairs):
    old, new = [before for before, _ in pairs], [before if after is None else after for before, after in pairs]
    Files(tmp_path_factory.mktemp("patch")).round_trip(shard(old), shard(new))


def test_every_bit_pattern_and_every_step_survives(files):
    every = np.arange(1 << 16, dtype=np.uint16)
    shuffled = np.random.default_rng(0).permutation(every)
    for new in (every, every ^ 0x8000, shuffled, every + shuffled):
        files.round_trip(shard(every), shard(new))


def test_other_types_and_odd_sizes_survive_across_blocks(files):
    size = 2 * BLOCK_BYTES + 5
    entries = {"a": tensor("BOOL", [1], 0, 1), "b": tensor("F32", [size // 4], 1, size)}
    old = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    for places in ([0], [size - 1], [size - 6, size - 5]):
        new = old.copy()
        new[places] ^= 0xFF
        files.round_trip(container(entries, old.tobytes()), container(entries, new.tobytes()))


@pytest.mark.parametrize("learning_rate", [1e-6, 2e-5])
def test_a_patch_is_under_half_of_gaps_and_values(files, learning_rate):
    old, new = adam_like_step(1 << 22, learning_rate)
    indices = np.flatnonzero(old != new)
    columns = (np.diff(indices, prepend=0).astype(np.uint32), new[indices])
    planes = [plane for column in columns for plane in column.view(np.uint8).reshape(len(indices), -1).T]
    baseline = sum(len(zstandard.compress(plane.tobytes())) for plane in planes)
    assert len(files.round_trip(shard(old), shard(new))) < 0.5 * baseline


def test_memory_does_not_grow_with_the_shard(files):
    for path, values in zip((files.old, files.new), adam_like_step(1 << 20, 2e-5), strict=True):
        path.write_bytes(shard(np.tile(values, 16)))
    tracemalloc.start()
    make_patch(files.old, files.new, files.patch)
    apply_chain(files.old, [files.patch], files.result)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < files.old.stat().st_size / 2


def test_the_format_is_frozen(files):
    old = shard([0x3F80, 0x0100, 0x0080, 0x3F80])
    files.round_trip(old, old)
    # The header is 36 words, and three of them are zero. Below cutoff 3 the slots are those, then words 0, 38 and 37,
    # and then all words. Gaps 4 and 40 name words 38 and 39.
    gaps, sizes, signs = [1, 2, 20, 0b0000_0000], [2, 0, 1, 0b0100_0000, 0b1000_0000], [0b0100_0000]
    assert files.apply(record(3, 2, bytes(gaps + sizes + signs))) == shard([0x3F80, 0x0100, 0x0083, 0x3F7A])


def test_a_chain_of_any_length_is_applied_in_order(files, tmp_path):
    versions = [shard([step, 3 * step, 0x8000 * (step % 2)]) for step in range(MAX_AT_ONCE + 3)]
    patches = [tmp_path / f"patch-{step}" for step in range(1, len(versions))]
    for patch, (old, new) in zip(patches, pairwise(versions), strict=True):
        patch.write_bytes(files.round_trip(old, new))
    files.old.write_bytes(versions[0])
    apply_chain(files.old, patches, files.result)
    assert files.result.read_bytes() == versions[-1]


def test_a_shard_with_holes_is_patched_around_them(files):
    old, new = map(shard, adam_like_step(3 * BLOCK_BYTES // 2, 2e-5))
    files.round_trip(old, new)

    def with_holes(data):
        return bytes(BLOCK_BYTES) + data[BLOCK_BYTES : 3 * BLOCK_BYTES] + bytes(len(data) - 3 * BLOCK_BYTES)

    files.old.write_bytes(with_holes(old))
    apply_chain(files.old, [files.patch], files.result, holes={0, 3})
    assert files.result.read_bytes() == with_holes(new) != with_holes(old)


def test_different_layouts_have_no_patch(files):
    with pytest.raises(ValueError, match="laid out differently"):
        files.round_trip(shard([1]), shard([1, 2]))
    assert not files.patch.exists()


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (b"", "ends too soon"),
        (bytes(10), "past the end"),
        (record(0, 41, bytes(20)), "more changes than"),
        (struct.pack("<BII", 0, 1, 2**32 - 1), "more changes than"),
        (record(0, 1, bytes(1 << 20)), "unpacks to more"),
        (struct.pack("<BII", 0, 1, 8) + b"not zstd", "damaged"),
        (record(0, 1, bytes(3)), "ends too soon"),
        (record(0, 1, bytes(6)), "out of range"),
        (record(0, 1, bytes([0, 40, 0, 0, 0])), "out of range"),
        (record(0, 1, bytes([255, 1, 0, 0, 0])), "out of range"),
        (record(0, 1, bytes([0, 0, 8, 255, *bytes(9)])), "out of range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_refused_and_leaves_nothing(files, records, message):
    files.round_trip(shard([1, 2, 3, 4]), shard([1, 2, 3, 4]))
    with pytest.raises(ProtocolError, match=message):
        files.apply(records)
    assert set(files.old.parent.iterdir()) == {files.old, files.new, files.patch}


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        ("format", ProtocolError, "not a Commonweight patch"),
        ("version", VersionError, "upgrade"),
        ("shard_bytes", ProtocolError, "another size"),
    ],
)
def test_a_patch_for_something_else_is_refused(files, key, error, message):
    files.round_trip(shard([1]), shard([1]))
    with pytest.raises(error, match=message):
        files.apply(bytes(9), **{key: "2"})


@pytest.mark.parametrize(
    "data",
    [
        b"",
        struct.pack("<Q", 2**62) + b"{}",
        struct.pack("<Q", 100_005) + b'{"w":' + b"[" * 100_000,
        struct.pack("<Q", 7) + b'{"\xff":1}',
        container([], b""),
        container({"w": tensor("BF16", [2**40], 0, 2**41)}, bytes(2)),
        container({"w": tensor("BF16", [2**40], 0, 2)}, bytes(2)),
        container({"w": tensor("BF16", [-1, -1], 0, 2)}, bytes(2)),
        container({"w": tensor("BF16", [1] * 17, 0, 2)}, bytes(2)),
        container({"w": tensor("BF16", [2**63, 2**63], 0, 0)}, b""),
        container({"w": tensor("BF17", [1], 0, 2)}, bytes(2)),
        container({"w": tensor("BF16", [1], 0, 2)}, bytes(4)),
        container({"v": tensor("BF16", [1], 0, 2), "w": tensor("BF16", [1], 0, 2)}, bytes(2)),
    ],
    ids=lambda _: "",
)
def test_a_lying_header_is_refused(files, data):
    files.round_trip(shard([1]), shard([2]))
    files.new.write_bytes(data)
    with pytest.raises(ProtocolError, match="header"):
        apply_chain(files.old, [files.new], files.result)
    with files.new.open("rb") as file, pytest.raises(ProtocolError, match="header"):
        read_header(file, "The shard")


@seeded
@given(st.integers(0, 255), st.integers(0, 9), st.lists(st.integers(0, 3) | st.integers(0, 255), max_size=30))
def test_garbage_is_refused_or_gives_a_shard_of_the_right_size(tmp_path_factory, cutoff, count, body):
    files, old = Files(tmp_path_factory.mktemp("patch")), shard(range(0, 1024, 128))
    files.round_trip(old, old)
    try:
        result = files.apply(record(cutoff, count, bytes(body)))
    except ProtocolError:
        return
    assert len(result) == len(old)
