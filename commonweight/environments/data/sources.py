"""Opens the rows that a config or a path names."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from commonweight.environments.rows import Row, Rows
from commonweight.environments.source_config import SourceConfig
from commonweight.errors import UsageError
from commonweight.runtime.files import write_atomically
from commonweight.runtime.text_files import read_text


def open_rows(config: SourceConfig, held_out: bool = False) -> Sequence[Row]:
    """The training rows, or the first `eval_rows` held-out ones."""
    if held_out:
        return open_file(Path(config.eval_data))[: config.eval_rows] if config.eval_data else []
    return open_file(Path(config.data))


def open_file(path: Path) -> Sequence[Row]:
    return Rows(path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, 256_000_000))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}).") from None


def write_rows(path: Path, rows: Iterable[Row]) -> int:
    lines = [json.dumps(row.fields, ensure_ascii=False) + "\n" for row in rows]
    write_atomically(path, "".join(lines).encode())
    return len(lines)
