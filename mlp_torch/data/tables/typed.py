"""Tables whose cells have types of their own: DataFrames, Parquet files and Excel workbooks."""

import datetime
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlp_torch.data.tables.names import Finder, unique_names
from mlp_torch.data.tables.table import HEADER_ROWS, Cells, Table, Wanted, require_narrow
from mlp_torch.recipe import Reading

ROWS_AT_ONCE = 2**16


def read_frame(frame: Any, wanted: Wanted, reading: Reading) -> Iterator[Table]:
    """A pandas DataFrame. Its rows are counted from 1, and its index is not read."""
    width = frame.shape[1]
    require_narrow(width)
    names = wanted.numbered(width) if reading.no_header else unique_names(map(str, frame.columns))
    columns, periods, texts = {}, {}, set()
    categoricals = frozenset(name for name, dtype in zip(names, frame.dtypes, strict=True) if str(dtype) == "category")
    for place, name in enumerate(names):
        if str((series := frame.iloc[:, place]).dtype).startswith("period"):
            periods[name], series = _plain(pa.array(series.array.asi8, mask=series.array.isna())), series.dt.start_time
        try:
            cells = pa.array(series, from_pandas=True)
            texts |= {name} if _is_text(cells.type) else set()
        except (pa.ArrowException, OverflowError):  # cells of several types
            cells = pa.array(series.astype(str).where(series.notna()), pa.string(), from_pandas=True)
        columns[name] = _plain(cells)
    for start in range(0, max(len(frame), 1), ROWS_AT_ONCE):
        lines = np.arange(start, min(start + ROWS_AT_ONCE, len(frame))) + 1
        part, numbered = ({name: c.slice(start, ROWS_AT_ONCE) for name, c in d.items()} for d in (columns, periods))
        yield Table(part, lines, unit="row", texts=frozenset(texts), categoricals=categoricals, periods=numbered)


def read_parquet(path: Path, wanted: Wanted, reading: Reading) -> Iterator[Table]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            stored = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            require_narrow(len(stored))
            names, done = wanted.numbered(len(stored)) if reading.no_header else unique_names(stored), 0
            empty = [file.schema_arrow.empty_table().select(stored)]
            for batch in file.iter_batches(ROWS_AT_ONCE, columns=stored) if file.metadata.num_rows else empty:
                columns = dict(zip(names, map(_plain, batch.columns), strict=True))
                texts = frozenset(name for name, c in zip(names, batch.columns, strict=True) if _is_text(c.type))
                yield Table(columns, np.arange(done, done := done + len(batch)) + 1, unit="row", texts=texts)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is damaged or is not a Parquet file ({error}); save it again") from error


def read_workbook(path: Path, wanted: Wanted, reading: Reading) -> Iterator[Table]:
    """The sheet that was asked for, else the one that was trained on, else the first that has the header."""
    sheets = _sheets(path, reading.sheet)
    if wanted.sheet in sheets:  # so that it comes first without a header too
        sheets = {wanted.sheet: sheets[wanted.sheet]} | sheets
    if reading.no_header:
        title, start = next((title for title, rows in sheets.items() if any(rows)), next(iter(sheets))), 0
    else:
        tops = {
            title: [list(map(_text, row)) for row in islice(rows, HEADER_ROWS + 20)] for title, rows in sheets.items()
        }
        width = max((len(row) for rows in tops.values() for row in rows), default=0)
        tops = {title: [row + [""] * (width - len(row)) for row in rows] for title, rows in tops.items()}
        title, header = wanted.header(tops, wanted.sheet)
        start = header + 1
    width = max(map(len, sheets[title][max(start - 1, 0) :]), default=0)
    require_narrow(width)
    names = wanted.numbered(width) if reading.no_header else unique_names((tops[title][header] + [""] * width)[:width])
    rows = sheets[title][start:]
    columns = {name: _column([row[n] if n < len(row) else None for row in rows]) for n, name in enumerate(names)}
    several = sum(map(any, sheets.values())) > 1
    if several and wanted.sheet not in (None, title):
        warnings.warn(
            f"sheet {title!r} is read, where training read {wanted.sheet!r}; --sheet picks another", stacklevel=2
        )
    details = f"sheet {title!r}" + (" (--sheet picks another)" if several else "")
    yield Table(columns, np.arange(len(rows)) + start + 1, details=details, unit="row", sheet=title)


def _sheets(path: Path, name: str | None) -> dict[str, list[list[Any]]]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:  # about styles that it does not know
        try:
            sheets = {sheet.title: sheet for sheet in openpyxl.load_workbook(file, True, data_only=True).worksheets}
        except Exception as error:  # a damaged file can fail anywhere in the reader
            raise ValueError("it is damaged or is not an .xlsx workbook; save it again as .xlsx or CSV") from error
        if name is not None:
            numbered = dict(zip(map(str, range(1, len(sheets) + 1)), sheets, strict=True))
            if (title := Finder(sheets).get(name) or numbered.get(name)) is None:
                raise ValueError(f"it has no sheet {name!r}; its sheets are {', '.join(map(repr, sheets))}")
            sheets = {title: sheets[title]}
        for sheet in sheets.values():
            sheet.reset_dimensions()  # some programs write wrong ones
        return {title: [_values(row) for row in sheet.iter_rows()] for title, sheet in sheets.items()}


def _values(row: Sequence[Any]) -> list[Any]:
    """As they are shown, so 24% keeps its sign, as in the same sheet saved as CSV. Empty cells at the end are cut."""
    values = [
        _text(round(100 * c.value, 10)) + "%" if type(c.value) in (int, float) and "%" in c.number_format else c.value
        for c in row
    ]
    while values and values[-1] is None:
        values.pop()
    return values


def _column(values: list[Any]) -> Cells:
    kinds = {type(value) for value in values if value is not None}
    if kinds <= {int, float}:
        return pa.chunked_array([np.array(values, dtype=float)])
    if kinds == {datetime.datetime}:
        return _plain(pa.array(values))
    return pa.chunked_array([list(map(_text, values))], pa.string())


def _text(value: Any) -> str:
    if isinstance(value, float) and len(repr(value).partition(".")[2]) == 3:
        return f"{value!r}0"  # among text, 1.234 could be taken for a thousand
    return "" if value is None else str(value)


def _is_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _plain(cells: Any) -> Cells:
    """As strings, numbers or wall-clock timestamps."""
    cells, types = cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells]), pa.types
    if types.is_dictionary(kind := cells.type):
        return _plain(cells.cast(kind.value_type))
    if types.is_timestamp(kind) or types.is_date(kind):
        return (pc.local_timestamp(cells) if getattr(kind, "tz", None) else cells).cast(pa.timestamp("s"), safe=False)
    if types.is_duration(kind):
        return _plain(cells.cast(pa.duration("ms"), safe=False).cast(pa.int64()))
    if types.is_integer(kind) and kind != pa.uint64():
        return cells.cast(pa.int64())
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return cells.cast(pa.float64(), safe=False)
    if types.is_boolean(kind):
        return pc.if_else(cells, "True", "False")
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:  # lists, records and raw bytes
        return pa.chunked_array([list(map(_text, cells.to_pylist()))], pa.string())
