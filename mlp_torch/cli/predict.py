"""`mlp-torch predict`."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, dropwhile
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from mlp_torch.checkpoint import replacing
from mlp_torch.ownership import require_replaceable, start_of
from mlp_torch.predictor import load
from mlp_torch.recipe import Reading
from mlp_torch.text import printable

Columns = list[tuple[str, np.ndarray]]
ANSWER = re.compile(r"prediction(_\d+)?|probability_.*", re.DOTALL)  # the names of the columns that we add


def run(
    checkpoint: str, data: str, reading: Reading, out: str | None, proba: bool, keep: list[str], force: bool
) -> int:
    path = Path(out).expanduser() if out and out != "-" else None
    if path and path.suffix.lower() in (".xlsx", ".xls", ".parquet", ".gz"):
        raise ValueError(f"predictions are written as CSV, so --out should not end in {path.suffix}; use .csv")
    chunks = _chunks(load(checkpoint), data, reading, proba, keep)
    chunks = chain([first := next(chunks)], chunks)  # most faults show in the first, before anything is written
    if path is None:
        _write(chunks, sys.stdout)
        return 0
    require_replaceable(path, partial(_holds_predictions, first), force, [checkpoint, data])
    # A pipe or a device is written to; only a regular file is replaced.
    opener: Any = open if path.exists() and not path.is_file() else replacing
    with opener(path, "w", newline="", encoding="utf-8") as file:
        rows = _write(chunks, file)
    print(f"wrote {rows:,} predictions to {out}", file=sys.stderr)
    return 0


def _holds_predictions(columns: Columns, path: Path) -> bool:
    """Whether the file's header is one that `predict` writes, with no other kept columns than the present ones."""
    text = start_of(path, 2**20).decode(errors="replace")
    with suppress(csv.Error):
        header, present = next(csv.reader(io.StringIO(text))), {_cell(name) for name, _ in columns}
        answers = list(dropwhile(lambda name: name in present and not ANSWER.fullmatch(name), header))
        return answers[:1] in (["prediction"], ["prediction_1"]) and all(
            name == "name" or ANSWER.fullmatch(name) for name in answers
        )
    return False


def _chunks(predictor: Any, data: str, reading: Reading, proba: bool, keep: list[str]) -> Iterator[Columns]:
    if hasattr(predictor, "chunks"):
        for table, outputs in predictor.chunks(data, reading):
            kept, answers = dict(map(table.as_written, keep)), _answers(predictor, outputs, proba)
            columns = [
                *((f"{name} (input)" if ANSWER.fullmatch(name) else name, v) for name, v in kept.items()),
                *answers,
            ]
            yield [(name, table.aligned(values)) for name, values in columns]
    elif keep:
        raise ValueError("--keep copies a table's columns, but this model was not trained on a table")
    else:
        examples = predictor.read(data, reading, labelled=False)
        files = [("file", np.array(examples.files))] if examples.files else []
        yield [*files, *_answers(predictor, predictor.outputs(examples.x), proba)]


def _answers(predictor: Any, outputs: Tensor, proba: bool) -> Columns:
    predicted = predictor.targets.decode(outputs)
    several = predicted.ndim == 2
    suffixes = [f"_{n + 1}" for n in range(predicted.shape[1])] if several else [""]
    columns = [
        (f"prediction{suffix}", values) for suffix, values in zip(suffixes, np.atleast_2d(predicted.T), strict=True)
    ]
    if names := getattr(predictor.targets, "names", None):
        columns.append(("name", np.array(names)[predicted]))
    if proba:
        found = predictor.probabilities(outputs)
        for suffix, labels, p in zip(suffixes, predictor.targets.labels, found if several else [found], strict=True):
            rounded = p.astype(float).round(7).T
            columns += [(f"probability{suffix}_{label}", values) for label, values in zip(labels, rounded, strict=True)]
    return columns


def _write(chunks: Iterator[Columns], file: IO[str]) -> int:
    writer, rows = csv.writer(file, lineterminator="\n"), 0
    cell = _shown if file.isatty() else _cell
    for n, columns in enumerate(chunks):
        if n == 0:
            writer.writerow(cell(name) for name, _ in columns)
        plain = [values.dtype.kind in "biuf" and not np.isnan(values).any() for _, values in columns]
        cells = (v.tolist() if safe else map(cell, v.tolist()) for (_, v), safe in zip(columns, plain, strict=True))
        writer.writerows(zip(*cells, strict=True))
        rows += len(columns[0][1])
    return rows


def _shown(value: Any) -> Any:
    return printable(_cell(value)) if isinstance(value, str) else _cell(value)


def _cell(value: Any) -> Any:
    """Empty for a missing value, and with an apostrophe before text that a spreadsheet would run as a formula.

    >>> [_cell(value) for value in ("=1+1", "-1,5%", "cat", float("nan"))]
    ["'=1+1", '-1,5%', 'cat', None]
    """
    if not isinstance(value, str):
        return value if value == value else None
    formula = re.match(r"\s*[=+\-@]|[\t\r]", value) and not re.fullmatch(r"[+-][\d.,]*([eE][+-]?\d+)?%?", value)
    return ("'" if formula else "") + value.replace("\r\n", "\n").replace("\r", "\n")
