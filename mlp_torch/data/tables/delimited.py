"""CSV and TSV files, gzipped or not, as chunks of text cells."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from mlp_torch.data.encodings import encoding_of
from mlp_torch.data.tables.names import unique_names
from mlp_torch.data.tables.table import HEADER_ROWS, Table, Wanted, require_narrow, usual_width
from mlp_torch.recipe import Reading

SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}  # commas last: they may be decimal ones
BLOCK = 2**23  # bytes per chunk


def read_delimited(path: Path, wanted: Wanted, reading: Reading) -> Iterator[Table]:
    try:
        encoding = reading.encoding or _guess_encoding(path)
        separator, names, skipped = _layout(path, encoding, wanted, reading.no_header)
        yield from _Rows(names, separator, skipped, encoding).read(path)
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"it cannot be decoded ({error}); name its encoding with --encoding") from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it cannot be unpacked ({error}); copy or compress it again") from error
    except (pa.ArrowInvalid, csv.Error) as error:
        cause = "name its encoding with --encoding" if "UTF8" in str(error) else "look for a quote that is never closed"
        raise ValueError(f"it cannot be read as a table ({error}); {cause}") from error


def _open(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb"))


def _guess_encoding(path: Path) -> str:
    """From the first stretch of lines that is not plain ASCII. `names.Finder` makes up for a wrong code page."""
    with _open(path) as file:
        stretches = iter(lambda: file.read(2**20) + file.readline(), b"")
        sample = next((stretch for stretch in stretches if not stretch.isascii()), b"")
    whole = sample + b"\0" * (b"\0" in sample and len(sample) % 2)  # a line of UTF-16 ends one byte later
    return encoding_of(whole)


def _layout(path: Path, encoding: str, wanted: Wanted, no_header: bool) -> tuple[str, list[str], int]:
    """The separator, the columns' names, and the number of lines before the first row."""
    with io.TextIOWrapper(_open(path), encoding, newline="") as file:
        top = [line.removeprefix("\ufeff") for line in islice(file, HEADER_ROWS + 20)]
    if any("\0" in line for line in top):
        raise ValueError("it is not text; save it as CSV, .xlsx or .parquet, or name its encoding with --encoding")
    readings, ends = {separator: list[list[str]]() for separator in SEPARATORS}, dict[str, list[int]]()
    for separator, rows in readings.items():
        reader, ends[separator] = csv.reader(top, delimiter=separator), []
        try:
            for row in reader:
                rows.append(row)
                ends[separator].append(reader.line_num)
        except csv.Error:  # with the wrong separator, a wide row is one overlong field
            continue
    if no_header:
        separator = next((s for s, rows in readings.items() if usual_width(rows) > 1), ",")
        if not usual_width(readings[separator]):
            raise ValueError("it is empty")
        return separator, wanted.numbered(usual_width(readings[separator])), 0
    separator, n = wanted.header(readings)
    header, below = readings[separator][n], readings[separator][n + 1 :]
    width = usual_width(below)  # a separator at the end of every row, or of the header alone, adds no column
    if width > len(header) and not any("".join(row[len(header) :]).strip() for row in below if len(row) == width):
        header = header + [""] * (width - len(header))
    elif width and not "".join(header[width:]).strip():
        header = header[:width]
    return separator, unique_names(header), ends[separator][n]


class _Rows:
    """Reads the rows under the header, keeping count of the line that each starts on."""

    def __init__(self, names: list[str], separator: str, skipped: int, encoding: str) -> None:
        require_narrow(len(names))
        self.names, self.separator, self.skipped, self.encoding = names, separator, skipped, encoding
        self.odd: list[tuple[int, str]] = []  # the records with the wrong number of fields: their numbers and text
        self.record = self.line = skipped + 1  # of the next record

    def read(self, path: Path) -> Iterator[Table]:
        def note(row: Any) -> str:
            self.odd.append((row.number, row.text))
            return "skip"

        with pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else None) as file:
            try:
                batches = arrow_csv.open_csv(
                    file,
                    arrow_csv.ReadOptions(
                        use_threads=False,
                        block_size=BLOCK,
                        skip_rows=self.skipped,
                        column_names=self.names,
                        encoding=self.encoding.replace("utf_8", "utf8"),
                    ),
                    arrow_csv.ParseOptions(
                        delimiter=self.separator,
                        newlines_in_values=True,
                        ignore_empty_lines=False,
                        invalid_row_handler=note,
                    ),
                    arrow_csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string())),
                )
            except pa.ArrowInvalid as error:
                if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
                    raise
                batches = []
            for batch in batches:
                yield self._table(batch.columns, last=False)
        yield self._table([pa.array([], pa.string())] * len(self.names), last=True)

    def _table(self, columns: list[Any], last: bool) -> Table:
        rows, odd = len(columns[0]), list[tuple[int, str]]()
        while self.odd and (last or self.odd[0][0] <= self.record + rows + len(odd)):
            odd.append(self.odd.pop(0))
        whole = np.ones(rows + len(odd), dtype=bool)
        whole[[number - self.record for number, _ in odd]] = False
        spans, long = (
            np.ones(len(whole), dtype=np.int64),
            dict(zip(np.flatnonzero(~whole), (t for _, t in odd), strict=True)),
        )
        spans[~whole] += [text.count("\n") for _, text in odd] or 0
        for cells in columns:
            if rows and (np.frombuffer(cells.buffers()[2] or b"", np.uint8) == ord("\n")).any():
                breaks = pc.count_substring(cells, "\n").to_numpy()
                spans[whole] += breaks
                long |= dict(zip(np.flatnonzero(whole)[breaks > 0], cells.filter(breaks > 0).to_pylist(), strict=True))
        lines = self.line + spans.cumsum() - spans
        for place, text in sorted(long.items()):
            if len(self.names) > 1 and self._holds_rows(text, malformed=not whole[place]):
                raise ValueError(
                    f"a quote on line {lines[place]} is never closed and swallows the rows after it; mend it"
                )
        self.record, self.line = self.record + len(whole), self.line + int(spans.sum())
        malformed = [
            int(line)
            for line, (_, text) in zip(lines[~whole], odd, strict=True)
            if text.strip(f'{self.separator} \t"\x1a') and not (text.startswith("#") and text.count(self.separator) < 2)
        ]
        details = SEPARATORS[self.separator] + ("" if self.encoding == "utf_8" else f", read as {self.encoding}")
        cells = {name: pa.chunked_array([column]) for name, column in zip(self.names, columns, strict=True)}
        return Table(cells, lines[whole], malformed, self.separator, details)

    def _holds_rows(self, text: str, malformed: bool) -> bool:
        """Whether the further lines of one cell, or of one malformed record, look like rows of the table."""
        further = [line for line in text.split("\n")[1:] if line.strip()]
        like_rows = sum(line.count(self.separator) >= len(self.names) - 1 for line in further)
        return like_rows >= (1 if len(self.names) > 4 else 3) and (malformed or like_rows >= 0.9 * len(further))
