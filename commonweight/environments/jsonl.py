"""Finds and parses the lines of a JSONL file, however it was saved, or says what is wrong with it."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from commonweight.errors import UsageError

MAX_LINE_CHARACTERS = 4_000_000
MAX_NESTING = 64

_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")  # UTF-32's mark begins with UTF-16's
_BOM = "\ufeff"
_STRING_OR_TEXT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]+')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_MEND = 'write one JSON object on each line, such as {"question": "1 + 1?", "answer": "2"}'


class Line(NamedTuple):
    number: int
    offset: int
    data: bytes


def detect_encoding(start: bytes) -> str:
    """By the byte-order mark, or else by the zero bytes around the first character, which is ASCII."""
    for encoding in _ENCODINGS:
        if start.startswith(tuple(first.encode(encoding) for first in _BOM + "{[ \t\r\n")):
            return encoding
    return "utf-8"


def read_lines(file: BinaryIO, encoding: str, name: str) -> Iterator[Line]:
    """Yields each line that isn't blank."""
    # Bad bytes are let through here and caught line by line, as the decoder runs ahead of the line count.
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    offset = 0
    with io.TextIOWrapper(file, encoding, errors, newline="") as reader:
        for number in itertools.count(1):
            try:
                text = reader.readline(MAX_LINE_CHARACTERS + 1)
                data = text.encode(encoding)
            except UnicodeError:
                raise UsageError(
                    f"{name}, line {number} is not valid {encoding.upper()} text; save the file as JSONL in UTF-8."
                ) from None
            if not text:
                return
            if len(text) > MAX_LINE_CHARACTERS:
                raise UsageError(f"{name}, line {number} has over {MAX_LINE_CHARACTERS:,} characters; {_MEND}.")
            if _trim(text):
                yield Line(number, offset, data)
            offset += len(data)


def parse_line(text: str, place: str) -> dict[str, Any]:
    text = _trim(text)
    if not text.startswith("{"):
        raise UsageError(f"{place} {_describe(text)}; {_MEND}.")
    if _is_too_deep(text):
        raise UsageError(f"{place} is nested over {MAX_NESTING} levels deep; flatten the row.")
    try:
        fields: dict[str, Any] = json.loads(text)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(fields, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise UsageError(f"{place} is not valid JSON ({cause}); {_MEND}.") from None
    except UnicodeError:
        raise UsageError(f"{place} has half of a \\ud800-style pair, as from a cut emoji; remove it.") from None
    except ValueError:
        raise UsageError(f"{place} has a number with too many digits; put it in quotes.") from None
    return fields


def _trim(text: str) -> str:
    # Files that were joined have a mark on any line, and DOS tools end a file with Ctrl-Z.
    return text.strip(_BOM + "\x1a").strip()


def _describe(text: str) -> str:
    if text.startswith("["):
        return "begins a JSON array, not an object"
    if not text.startswith(("#", "//")) and re.search("[,;\t]", text):
        return "looks like CSV, not JSON"
    return "is not a JSON object"


def _is_too_deep(text: str) -> bool:
    if text.count("{") + text.count("[") <= MAX_NESTING:
        return False
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in _STRING_OR_TEXT.sub("", text))
    return any(depth > MAX_NESTING for depth in depths)
