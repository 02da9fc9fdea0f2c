"""Reads the header of a safetensors file that may be hostile."""

import math
import os
from typing import Annotated, BinaryIO, NamedTuple

import msgspec

from commonweight.errors import ProtocolError

MAX_HEADER_BYTES = 8 << 20

_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "U16 I16 F16 BF16",
        32: "U32 I32 F32",
        64: "U64 I64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Tensor(msgspec.Struct):
    dtype: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Size, _Size]


class Header(NamedTuple):
    raw: bytes  # everything before the tensors' data
    metadata: dict[str, str]
    data_bytes: int


def read_header(file: BinaryIO, name: str) -> Header:
    """Checks that the tensors fill the rest of the file exactly, and leaves `file` at their start."""
    prefix = file.read(8)
    length = int.from_bytes(prefix, "little")
    data_bytes = os.fstat(file.fileno()).st_size - 8 - length
    if length > MAX_HEADER_BYTES or data_bytes < 0:
        raise ProtocolError(f"{name} is not a safetensors file: the length of its header is impossible.")
    text = file.read(length)
    try:
        entries = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        metadata: dict[str, str] | None = msgspec.json.decode(
            entries.pop("__metadata__", b"null"), type=dict[str, str] | None
        )
        tensors = [msgspec.json.decode(entry, type=_Tensor) for entry in entries.values()]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise ProtocolError(f"{name} is not a safetensors file: its header is malformed.") from None
    if _filled_bytes(tensors) != data_bytes:
        raise ProtocolError(f"{name} has a header that does not match its data.")
    return Header(prefix + text, metadata or {}, data_bytes)


def _filled_bytes(tensors: list[_Tensor]) -> int | None:
    """None if the tensors overlap, leave a hole, or are not the size that their shapes say."""
    filled = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.data_offsets):
        start, end = tensor.data_offsets
        bits = _BITS.get(tensor.dtype)
        if bits is None or start != filled or bits * math.prod(tensor.shape) != 8 * (end - start):
            return None
        filled = end
    return filled
