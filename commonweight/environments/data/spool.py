"""Rows are copied once to a nameless temporary file, so that any format gives cheap random access in little memory.

A run then goes on with the data that it checked, whatever happens to the original.
"""

import marshal
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import overload

from commonweight.environments.rows import Row
from commonweight.errors import CommonweightError, UsageError

MAX_ROWS = 100_000_000


class Spool(Sequence[Row]):
    def __init__(self, rows: Iterable[Row]) -> None:
        self._descriptor, path = tempfile.mkstemp(prefix="commonweight-rows-")
        os.unlink(path)
        weakref.finalize(self, os.close, self._descriptor)
        self._offsets = array("Q", [0])
        try:
            with open(self._descriptor, "wb", closefd=False) as file:
                for row in rows:
                    if len(self) == MAX_ROWS:
                        raise UsageError(f"{row.place} is past the limit of {MAX_ROWS:,} rows; split the data.")
                    self._offsets.append(self._offsets[-1] + file.write(marshal.dumps((row.fields, row.place))))
        except OSError as error:
            raise CommonweightError(
                f"Can't copy the rows to {tempfile.gettempdir()} ({error.strerror}); set TMPDIR to a folder with room."
            ) from None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        start, end = self._offsets[index : index + 2]
        return Row(*marshal.loads(os.pread(self._descriptor, end - start, start)))
