"""Opens the rows that a config or a path names. A file's format is told by its content, and then by its name."""

import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from commonweight.environments.data.arrow import read_data_set, read_parquet
from commonweight.environments.data.generated import generate_rows
from commonweight.environments.data.json_rows import read_json_rows
from commonweight.environments.data.spool import Spool
from commonweight.environments.data.tables import Columns, read_table
from commonweight.environments.data.text import detect_encoding, read_pieces
from commonweight.environments.rows import ANSWER_COLUMNS, Row
from commonweight.environments.source_config import GENERATED_KIND, SourceConfig, is_hub_id
from commonweight.errors import UsageError
from commonweight.runtime.files import move_durably

_BEGINS_JSON = re.compile(r'[\s\ufeff]*(?:```\w*\s*)?(?:\[\s*)?\{\s*"')
_OTHER_FORMATS = {
    b"PK\x03\x04": "is an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook",
    b"version https://git-lfs": "is only a Git LFS pointer",
}


def open_rows(config: SourceConfig, held_out: bool = False) -> Sequence[Row]:
    """The training rows, or the first `eval_rows` held-out ones."""
    source = config.eval_data if held_out else config.data
    if source is None and held_out:
        return []
    if source is None:
        raise UsageError("`environment.data` is missing; add it.")
    source = os.fspath(source)
    if config.kind == GENERATED_KIND and source.isidentifier():
        rows = generate_rows(source, config, held_out)
    elif os.path.isdir(source) or (is_hub_id(source) and not os.path.exists(source)):
        rows = read_data_set(source, config.subset, config.eval_split if held_out else config.split)
    else:
        rows = _read_file(Path(source), _columns(config))
    return _spooled(itertools.islice(rows, config.eval_rows if held_out else None), source)


def open_file(path: Path, config: SourceConfig | None = None) -> Sequence[Row]:
    """With `config`, a table's header and numbers are read as that environment's own data is."""
    return _spooled(_read_file(path, _columns(config) if config else Columns()), os.fspath(path))


def write_rows(path: Path, rows: Iterable[Row]) -> int:
    """Saves JSONL, whole or not at all. Returns the number of rows."""
    partial, count = path.with_name(f".partial-{os.getpid()}-{path.name}"), 0
    try:
        with partial.open("w", encoding="utf-8") as file:
            for row in rows:
                file.write(json.dumps(row.fields, ensure_ascii=False) + "\n")
                count += 1
        move_durably(partial, path)
    except OSError as error:
        raise UsageError(f"Can't write {path} ({error.strerror}); choose another place.") from None
    finally:
        partial.unlink(missing_ok=True)
    return count


def _spooled(rows: Iterable[Row], source: str) -> Spool:
    if not (spool := Spool(rows)):
        raise UsageError(f"{source} has no rows; check that it is the right file, and was saved whole.")
    return spool


def _columns(config: SourceConfig) -> Columns:
    named = [name for name in (config.prompt_column, config.answer_column, config.choices_column) if name]
    answers = (config.answer_column,) if config.answer_column else ANSWER_COLUMNS
    return Columns((*named, *Columns().expected), answers if config.has_numeric_answers else (), config.decimal_mark)


def _read_file(path: Path, columns: Columns) -> Iterator[Row]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with _opened(path) as file:
        start = file.peek(256)
        for mark, what in _OTHER_FORMATS.items():
            if start.startswith(mark):
                raise UsageError(f"{path} {what}; save the data itself as CSV, JSONL or Parquet.")
        encoding = detect_encoding(start)
        if start.startswith(b"PAR1") or suffix == ".parquet":
            yield from read_parquet(path)
        elif suffix in (".json", ".jsonl", ".ndjson") or _BEGINS_JSON.match(start.decode(encoding, "replace")):
            yield from read_json_rows(read_pieces(file, encoding, path.name), path.name, suffix == ".json")
        else:
            yield from read_table(read_pieces(file, encoding, path.name), path.name, columns)


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield io.BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} can't be unpacked ({error}); check that it was saved whole.") from None
    except OSError as error:
        raise UsageError(f"Can't read {path} ({error.strerror}); check the data's path.") from None
