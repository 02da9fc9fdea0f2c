"""Small text files that people write by hand."""

import codecs
from pathlib import Path

from commonweight.errors import UsageError
from commonweight.runtime.terminal import human_bytes


def read_text(path: Path, max_bytes: int) -> str:
    """In UTF-8 or UTF-16, with or without a byte-order mark, and with any kind of line end."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"Can't read {path} ({error.strerror}); check the path.") from None
    if len(data) > max_bytes:
        raise UsageError(f"{path} is larger than {human_bytes(max_bytes)}; check that it is the right file.")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} is not UTF-8; save the file as UTF-8.") from None
