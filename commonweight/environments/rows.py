"""The rows of a user's data file, and the problem that each one poses."""

import math
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO, overload

from msgspec import Struct

from commonweight.environments import jsonl
from commonweight.errors import UsageError

PROMPT_COLUMNS = ("question", "problem", "prompt", "messages")
ANSWER_COLUMNS = ("answer", "solution")

Message = dict[str, Any]  # `role` and `content`, and perhaps `tool_calls`, `name` and `tool_call_id`


class Row(Struct, frozen=True):
    fields: dict[str, Any]
    place: str

    def column(self, *names: str) -> Any | None:
        """The value under the first of `names`, in any letter case, that isn't null or blank."""
        for name in names:
            alike = (value for key, value in self.fields.items() if _is_same_name(key, name))
            for value in (self.fields.get(name), *alike):
                if not _is_blank(value):
                    return value
        return None


class Problem(Struct, frozen=True):
    messages: list[Message]
    answer: str | None
    row: Row


class Rows(Sequence[Row]):
    """A JSONL file. Every line is checked at once, but only its position is kept."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._numbers, self._offsets = array("Q"), array("Q")
        self._sizes, self._checksums = array("I"), array("I")
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a {'folder' if path.is_dir() else 'pipe or device'}; name a JSONL file.")
        with self._open() as file:
            self._encoding = jsonl.detect_encoding(file.read(4))
            file.seek(0)
            for line in jsonl.read_lines(file, self._encoding, path.name):
                self._parse(line.data, line.number)
                self._numbers.append(line.number)
                self._offsets.append(line.offset)
                self._sizes.append(len(line.data))
                self._checksums.append(zlib.crc32(line.data))
        if not self:
            raise UsageError(f"{path} has no rows; write one JSON object on each line.")

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        offset = self._offsets[index]
        with self._open() as file:
            file.seek(offset)
            data = file.read(self._sizes[index])
        if zlib.crc32(data) != self._checksums[index]:
            raise UsageError(f"{self._path} changed while in use; run the command again to read it afresh.")
        return self._parse(data, self._numbers[index])

    def _parse(self, data: bytes, number: int) -> Row:
        place = f"{self._path.name}, line {number}"
        return Row(jsonl.parse_line(data.decode(self._encoding), place), place)

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self._path.open("rb") as file:
                yield file
        except OSError as error:
            raise UsageError(f"Can't read {self._path} ({error.strerror}); check the data's path.") from None


def read_problem(row: Row, prompt_column: str | None = None, answer_column: str | None = None) -> Problem:
    """The answer may be absent, as a user's own reward needs none, unless its column is named."""
    prompt = _require(row, "prompt", (prompt_column,) if prompt_column else PROMPT_COLUMNS)
    value = _require(row, "answer", (answer_column,)) if answer_column else row.column(*ANSWER_COLUMNS)
    answer = _as_text(value)
    if answer is None and answer_column:
        raise UsageError(f"{row.place} has an answer that is neither text nor a number; write it as text.")
    return Problem(_read_messages(prompt, row.place), answer, row)


def _require(row: Row, what: str, names: tuple[str, ...]) -> Any:
    value = row.column(*names)
    if value is None:
        wanted, present = " or ".join(map(repr, names)), ", ".join(map(repr, row.fields)) or "none"
        raise UsageError(
            f"{row.place} has no {what} under {wanted} (its columns: {present}); fill it in, or set {what}_column."
        )
    return value


def _read_messages(prompt: object, place: str) -> list[dict[str, str]]:
    if text := _as_text(prompt):
        return [{"role": "user", "content": text}]
    messages = []
    for item in prompt if isinstance(prompt, list) else [None]:
        message = Row(item if isinstance(item, dict) else {}, place)
        role, content = message.column("role"), message.column("content")
        text = "" if content is None and "content" in message.fields else _as_text(content)
        if not isinstance(role, str) or text is None:
            raise UsageError(
                f"{place} has a prompt that is neither text nor a list of messages; "
                'write it as text, or as [{"role": "user", "content": "..."}].'
            )
        messages.append({"role": role.strip().lower(), "content": text})
    return messages


def _as_text(value: object) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    return str(value) if isinstance(value, str | int) else None


def _is_same_name(key: str, name: str) -> bool:
    return key.strip().casefold() == name.strip().casefold()


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN
