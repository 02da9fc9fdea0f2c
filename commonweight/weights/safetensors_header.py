"""Reads the header of a safetensors file that may be hostile."""

from typing import BinaryIO, NamedTuple

from safetensors import SafetensorError, safe_open

from commonweight.errors import ProtocolError

MAX_HEADER_BYTES = 8 << 20
MAX_DIMENSIONS = 16


class Header(NamedTuple):
    raw: bytes  # everything before the tensors' data
    metadata: dict[str, str]


def read_header(file: BinaryIO, name: str) -> Header:
    """Read the header, and leave `file` at the tensors. Raises `ProtocolError` unless they fill the rest exactly."""
    prefix = file.read(8)
    if (length := int.from_bytes(prefix, "little")) > MAX_HEADER_BYTES:
        raise ProtocolError(f"{name} is not a safetensors file: the length of its header is impossible.")
    try:
        with safe_open(file.name, framework="numpy") as tensors:
            metadata, names = tensors.metadata(), tensors.keys()
            if any(len(tensors.get_slice(each).get_shape()) > MAX_DIMENSIONS for each in names):
                raise ProtocolError(f"{name} has a header with a tensor of more than {MAX_DIMENSIONS} dimensions.")
    except SafetensorError:
        raise ProtocolError(f"{name} has a header that does not match its data, or is malformed.") from None
    return Header(prefix + file.read(length), metadata or {})
