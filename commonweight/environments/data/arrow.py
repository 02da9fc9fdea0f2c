"""Reads rows from Arrow's columns: Parquet files, and Hugging Face data sets."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from commonweight.environments.rows import Row
from commonweight.errors import UsageError, missing_extra

MAX_ROW_GROUP_BYTES = 4_000_000_000

_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if any(group.total_byte_size > MAX_ROW_GROUP_BYTES for group in groups):
                raise UsageError(f"{path} has a row group of over 4 GB; write it again with smaller ones.")
            batches = (batch.to_pydict() for batch in file.iter_batches(_BATCH_ROWS, use_threads=False))
            yield from _rows(batches, file.schema_arrow, path.name)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} can't be read as Parquet ({_cause(error)}); check that it was saved whole.") from None


def read_data_set(name: str, subset: str | None, split: str) -> Iterator[Row]:
    """Yield the rows of a split. `name` is an id on the hub, or a folder with a copy of a data set."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"{name} is not a file, and reading it as a Hugging Face data set", "datasets") from None
    try:
        if any(Path(name, saved).is_file() for saved in ("dataset_dict.json", "state.json")):
            found = datasets.load_from_disk(name)
            data_set = found[split] if isinstance(found, datasets.DatasetDict) else found
        else:
            data_set = datasets.load_dataset(name, subset, split=split)
        yield from _rows(data_set.iter(_BATCH_ROWS), data_set.data.schema, f"{Path(name).name} ({split})")
    except Exception as error:  # datasets, the hub and Arrow each have their own
        raise UsageError(
            f"Can't load the {split!r} split of the data set {name} ({_cause(error)}); "
            "check its name or path, `subset`, `split` and `eval_split`."
        ) from None


def _rows(batches: Iterable[dict[str, list[Any]]], schema: Any, name: str) -> Iterator[Row]:
    import numpy as np

    single_precision = [field.name for field in schema if field.type == "float32"]
    number = 0
    for batch in batches:
        for column in single_precision:  # or 0.1 would be 0.10000000149011612
            batch[column] = [value and float(str(np.float32(value))) for value in batch[column]]
        for values in zip(*msgspec.to_builtins(batch, enc_hook=str).values(), strict=True):
            number += 1
            yield Row(dict(zip(batch, values, strict=True)), f"{name}, row {number}")


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
