"""Works out what each column of a training table holds, and which are of no use."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlp_torch.data.tables.cells import SAMPLE, USUAL, sample_of, text_of
from mlp_torch.data.tables.columns import Column
from mlp_torch.data.tables.table import Cells

STRAY_SHARE = 0.05
_KEY = re.compile(r"(?i:(^|[\W_])(id|key|uuid)$|^id[\W_])|[a-z](Id|ID)$")
_COUNTER = re.compile(r"(?i)(^|[\W_])(no|nr|number|index|idx|code)\.?$|^(row|#|unnamed.*|column \d+)$|[a-z]Number$")
_TIMES = "year|yr|quarter|month|week|day|date|hour|minute|second|time|timestamp|period|season|step|t"
_TIME = re.compile(rf"(?i:(^|(?<!per)(?<!of)[\W_])({_TIMES})$)|[a-z]({_TIMES.title()})$")


def kind_of(cells: Cells, na: Sequence[str]) -> str:
    """Judged on a sample. A few stray cells, or one word throughout such as "unknown", do not make numbers text."""
    if cells.type != pa.string():
        return "date" if pa.types.is_timestamp(cells.type) else "number"
    text = text_of(sample_of(cells), (*USUAL, *na)).drop_null()
    if len(text) < min(len(cells), SAMPLE) / 10:  # mostly empty, so sample what there is
        text = sample_of(text_of(cells, (*USUAL, *na)).drop_null())
    for kind in ("number", "date", "time", "boolean"):
        values = Column("", kind).values(text, ())
        strays, read = text.filter(np.isnan(values)), values[~np.isnan(values)]
        few = len(strays) <= max(1, STRAY_SHARE * len(text)) and len(read) > len(strays)
        if kind == "boolean":  # "f" alone is as likely to be female, and a third answer is a category
            return kind if not len(strays) and len(set(read)) == 2 and _one_pair(text) else "category"
        if few or (len(pc.unique(strays)) <= 2 and len(set(read)) > 20):
            return kind
    return "category"


def _one_pair(text: Cells) -> bool:
    words = {word.lower() for word in pc.unique(text).to_pylist()}
    return words <= {"y", "n"} or words <= {"t", "f"} or not {"t", "f"} & words


def levels_of(cells: Cells, na: Sequence[str], forced: bool) -> list[str] | str:
    """A category's distinct values, or the reason that text like this is no category."""
    text = text_of(cells, (*USUAL, *na)).drop_null()
    distinct = pc.unique(text)
    if not forced and len(distinct) > (len(text) / 2 if len(text) > 40 else max(len(text) - 1, 7)):
        spaces = pc.mean(pc.count_substring(distinct.slice(0, SAMPLE), " ")).as_py()
        return "free text" if spaces >= 2 else "identifier"
    return sorted(distinct.to_pylist())


def named_as_key(name: str) -> bool:
    return bool(_KEY.search(name))


def named_as_time(name: str) -> bool:
    """
    >>> [named_as_time(name) for name in ("Year", "sale_day", "orderMonth", "hours per week", "holiday")]
    [True, True, True, False, False]
    """
    return bool(_TIME.search(name))


def is_key(name: str, cells: Cells) -> bool:
    """Whether whole numbers only name things, as those of store_id do."""
    return named_as_key(name) and not (Column("", "number").values(sample_of(cells), ()) % 1 > 0).any()


def is_counter(name: str, values: np.ndarray, alone: bool) -> bool:
    """Whether a column numbers the rows. Being unique is not enough: it must be named so, or count up by one.

    A short run that starts above 1 may be a measurement, such as an age, and a column named as a time is one.
    """
    if len(values) < 8 or (values[:SAMPLE] % 1 != 0).any():
        return False
    if _COUNTER.search(name):
        return len(np.unique(values)) > 0.9 * len(values)
    steps = np.diff(values)
    counts = not alone and not named_as_time(name) and (values[0] in (0, 1) or len(values) >= 100)
    return counts and bool((steps > 0).all()) and (steps == 1).mean() > 0.95


def missing_code(values: np.ndarray, innocent: np.ndarray) -> float | None:
    """A frequent value like −200 or 9999 that lies far outside all the others, if there is one."""
    known = values[~np.isnan(values)]
    for code in map(float, (known.min(), known.max()) if len(known) else ()):
        like_a_code = re.fullmatch(r"-?9{2,}(\.9+|\.0)|-[1-9]00+\.0|-[19]\.0|-?(9+8|8{3,}|7{3,})\.0", repr(code))
        if like_a_code and code not in innocent and (known == code).sum() >= max(3, len(known) / 200):
            rest = known[known != code]
            if len(np.unique(rest[: 10 * SAMPLE])) >= 5:
                low, high = np.quantile(rest, [0.25, 0.75])
                if abs(rest - code).min() > max(2 * (high - low), 0.25 * np.ptp(rest)):
                    return code
    return None


def determines(feature: np.ndarray, y: np.ndarray, classes: bool, bins: int) -> bool:
    """Whether one feature's bins, fitted on half of some rows, answer the other half all but perfectly."""
    if len(y) < 30:
        return False
    rows = (
        np.random.default_rng(0).permutation(len(y))[:10_000]
        if len(y) <= 10_000
        else np.arange(0, len(y), len(y) // 9973)
    )
    feature, y = np.nan_to_num(feature[rows], nan=np.inf), y[rows]
    edges = np.unique(feature)
    if bins and len(edges) > bins:
        edges = np.unique(np.quantile(feature, np.linspace(0, 1, min(bins, len(y) // 10) + 1)[1:], method="lower"))
    cell = np.searchsorted(edges, feature)
    fitted, tried = slice(0, None, 2), slice(1, None, 2)
    if classes:
        pairs, counts = np.unique(np.stack([cell[fitted], y[fitted]]), axis=1, return_counts=True)
        answers = np.full(len(edges), np.bincount(y).argmax())
        answers[pairs[0, counts.argsort()]] = pairs[1, counts.argsort()]  # the most frequent is written last
        return (answers[cell[tried]] != y[tried]).mean() < 0.08 * (y != np.bincount(y).argmax()).mean()
    sums, counts = (np.bincount(cell[fitted], weights, len(edges)) for weights in (y[fitted], None))
    answers = np.where(counts > 0, sums / counts.clip(min=1), y.mean())
    return float(np.mean((answers[cell[tried]] - y[tried]) ** 2)) < 0.02 * float(y.var())
