"""Opens any kind of table as chunks of rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlp_torch.data.sources import PARQUET, WORKBOOKS
from mlp_torch.data.tables.delimited import read_delimited
from mlp_torch.data.tables.names import folded
from mlp_torch.data.tables.table import Table, Wanted
from mlp_torch.data.tables.typed import read_frame, read_parquet, read_workbook
from mlp_torch.recipe import Reading

READERS = dict.fromkeys(PARQUET, read_parquet) | dict.fromkeys(WORKBOOKS, read_workbook)


def chunks_of(source: Any, wanted: Wanted, reading: Reading) -> Iterator[Table]:
    """Of a DataFrame, all rows. Of a file, all but empty rows and repeats of the header. There is always one chunk."""
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "iloc") or source.ndim != 2:
            raise ValueError(f"a table must be a pandas DataFrame or a file's path, got {type(source).__name__}")
        yield from read_frame(source, wanted, reading)
        return
    if not (path := Path(source).expanduser()).is_file():
        raise FileNotFoundError(f"there is no file {str(source)!r}; check the path")
    reader = READERS.get(path.suffix.lower(), read_delimited)
    for table in reader(path, wanted, reading):
        yield table if reader is read_parquet else table.only(~_filler(table, reading.no_header))


@contextmanager
def naming(source: Any) -> Iterator[None]:
    """Put the file's name before any complaint about it."""
    try:
        yield
    except ValueError as error:
        if not isinstance(source, str | os.PathLike):
            raise
        raise ValueError(f"{source}: {error}") from error


def _filler(table: Table, no_header: bool) -> np.ndarray:
    """Which rows are empty or repeat the header. Each column is only asked about the rows that are still in doubt."""
    filler = np.zeros(len(table), dtype=bool)
    for repeats in (False,) if no_header else (False, True):
        rows = np.arange(len(table))
        for name, column in table.columns.items():
            if not len(rows):
                break
            cells = column if len(rows) == len(table) else column.take(rows)
            if cells.type != pa.string():
                rows = rows[pc.is_null(cells, nan_is_null=True).to_numpy()]
                continue
            text = pc.utf8_trim(cells, ' \t\u00a0\ufeff"')
            allowed = ["", name, name.upper(), folded(name), name.rpartition(" (")[0]] if repeats else [""]
            rows = rows[pc.is_in(text, pa.array(allowed)).to_numpy()]
        filler[rows] = True
    return filler
