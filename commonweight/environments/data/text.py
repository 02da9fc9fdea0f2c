"""A data file as text, whatever its encoding and line ends."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from commonweight.errors import UsageError

MAX_ROW_CHARACTERS = 4_000_000
# Files that were joined have a byte-order mark on any line, and DOS tools end a file with Ctrl-Z.
MARKS = "\ufeff\x1a"
FENCE = re.compile(r"```\w*[ \t]*$", re.MULTILINE)  # around data that was copied from a chat or a README

_PIECE_CHARACTERS = 1 << 16
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # UTF-32's mark begins with UTF-16's


def detect_encoding(start: bytes) -> str:
    """By the byte-order mark, or else by the zero bytes around a first character that is ASCII."""
    for encoding in _WIDE_ENCODINGS:
        first = start[:4].decode(encoding, "replace")[:1]
        if first == "\ufeff" or "\0" < first <= "~":
            return encoding
    return "utf-8"


def read_pieces(file: BinaryIO, encoding: str, name: str) -> Iterator[str]:
    """The file's lines, each ending in a plain newline. A long one comes in several pieces."""
    # Bad bytes are let through here and caught line by line, as the decoder runs ahead of the line count.
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    line = 1
    with io.TextIOWrapper(file, encoding, errors) as reader:
        try:
            while piece := reader.readline(_PIECE_CHARACTERS):
                if not piece.isascii():
                    piece.encode()
                yield piece
                line += piece.endswith("\n")
        except UnicodeError:
            raise UsageError(
                f"{name}, line {line} is not valid {encoding.upper()} text; "
                'save the file as UTF-8 (in Excel, "CSV UTF-8").'
            ) from None
