"""Dates and times of day as seconds, on the clock that they were written in, and the features made of them."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlp_torch.data.tables.cells import by_spelling, floats, matching
from mlp_torch.data.tables.table import Cells

DAY = 86_400
PARTS = ("time", "day of the year", "weekday", "time of day")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_CLOCK = r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d)(?:[.,]\d+)?)? ?(?P<half>[ap]m)?"
_THEN = rf"(?:(?:t|,? +){_CLOCK} ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)?)?$"
_YEAR, _NAME = r"(?P<year>\d{4}|\d\d)", r"(?P<name>[a-z]{3})[a-z]*\.?"
_EITHER = rf"^(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]{_YEAR}{_THEN}"  # or month first
_FORMS = (
    rf"^(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_THEN}",
    r"^(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)$",
    rf"^(?:[a-z]+, )?(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- ]{_NAME},?[- ]{_YEAR}{_THEN}",
    rf"^(?:[a-z]+, )?{_NAME} (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}{_THEN}",
    _EITHER,
)


def parse_dates(text: Cells, order: str | None) -> np.ndarray:
    """Seconds since 1970, or NaN. `order` settles only the dates that could be read both ways."""
    with suppress(pa.ArrowInvalid):
        text.slice(0, 256).cast(pa.timestamp("s"))  # a cast that fails still runs to the end
        return floats(text.cast(pa.timestamp("s")).cast(pa.int64()))
    return by_spelling(text, partial(_spelled, month_first=order == "month-first"))


def numbered_dates(numbers: np.ndarray) -> np.ndarray:
    """Seconds since 1970 from years, from numbers such as 201712, 20171201 or 20171201183000, and from Unix times.

    >>> (numbered_dates(np.array([1971, 197002, 19700103, 864e6, 864e9, 12])) / DAY).tolist()
    [365.0, 31.0, 2.0, 10000.0, 10000.0, nan]
    """
    seconds = np.full(len(numbers), np.nan)
    for unit in (1, 1e3, 1e6, 1e9):  # Unix seconds, milliseconds, microseconds or nanoseconds, from 1973 to 2103
        seconds = np.where((numbers >= 1e8 * unit) & (numbers < 4.2e9 * unit), numbers / unit, seconds)
    for digits, rest in ((4, 101_000_000), (6, 1_000_000), (8, 0), (14, 0)):  # what a shorter number leaves out
        rows = np.flatnonzero(
            (numbers % 1 == 0) & (numbers >= 17 * 10 ** (digits - 2)) & (numbers < 22 * 10 ** (digits - 2))
        )
        text = pa.array(numbers[rows].astype(np.int64) * 10 ** (14 - digits) + rest).cast(pa.string())
        seconds[rows] = floats(pc.strptime(text, "%Y%m%d%H%M%S", "s", error_is_null=True).cast(pa.int64()))
    return seconds


def parse_times(text: Cells) -> np.ndarray:
    """Seconds since midnight, or NaN."""
    return by_spelling(text, lambda distinct: _clock(_fields(pc.utf8_lower(distinct), f"^{_CLOCK}$")))


def date_order(text: Cells) -> tuple[str | None, str | None]:
    """Whether the column shows days or months first, and otherwise a cell that depends on it, if there is one.

    >>> [date_order(pa.chunked_array([cells])) for cells in (["3/4/20", "3/25/20"], ["03/04/2020"], ["2020-03-04"])]
    [('month-first', None), (None, '03/04/2020'), (None, None)]
    """
    distinct = pc.unique(pc.utf8_slice_codeunits(text.filter(matching(text, r"\d\d?[-/.].*")), 0, 10))
    fields = _fields(distinct, r"^(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]\d\d")
    first, second = fields["day"], fields["month"]
    votes = int(((first > 12) & (second <= 12)).sum() - ((second > 12) & (first <= 12)).sum())
    if votes or matching(distinct, r"\d+\.\d+\.\d.*").any():  # with dots, the day comes first everywhere
        return "month-first" if votes < 0 else "day-first", None
    return None, next(iter(distinct.filter(abs(first - second) > 0).slice(0, 1).to_pylist()), None)


def date_parts(seconds: np.ndarray) -> list[np.ndarray]:
    """The PARTS of each moment."""
    days = np.floor(seconds / DAY)
    dates = np.nan_to_num(days).astype("int64").astype("datetime64[D]")
    new_year = dates.astype("datetime64[Y]").astype("datetime64[D]").astype(float)
    return [seconds / DAY, days - new_year, (days + 3) % 7, seconds - days * DAY]


def _spelled(text: Any, month_first: bool) -> np.ndarray:
    text, seconds = pc.utf8_lower(text), np.full(len(text), np.nan)
    for form in _FORMS:
        left = np.isnan(seconds)
        fields = _fields(text.filter(left), form)
        year, month = fields["year"], fields["name" if "name" in fields else "month"]
        day, year = fields.get("day", year * 0 + 1), np.where(year < 100, year + np.where(year < 69, 2000, 1900), year)
        if form is _EITHER:
            swapped = day <= 12 if month_first else month > 12
            day, month = np.where(swapped, month, day), np.where(swapped, day, month)
        months = np.nan_to_num((year - 1970) * 12 + month - 1).astype("int64").astype("datetime64[M]")
        start, end = (m.astype("datetime64[D]").astype(float) for m in (months, months + 1))
        real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
        clock = np.where(np.isnan(fields["hour"]), 0, _clock(fields)) if "hour" in fields else 0
        seconds[left] = np.where(real, (start + day - 1) * DAY + clock, np.nan)
    return seconds


def _fields(text: Any, pattern: str) -> dict[str, Any]:
    """Each named group as numbers, with NaN where it is absent. A month's name and am or pm count from 1."""
    found, fields = pc.extract_regex(text, pattern), {}
    for group, cells in zip(found.type, found.flatten(), strict=True):
        if words := {"name": MONTHS, "half": ("am", "pm")}.get(group.name):
            fields[group.name] = floats(pc.index_in(cells, pa.array(words))) + 1
        else:
            fields[group.name] = floats(pc.if_else(pc.equal(cells, ""), None, cells))
    return fields


def _clock(fields: dict[str, Any]) -> np.ndarray:
    hour, half, second = fields["hour"], fields["half"], np.nan_to_num(fields["second"])
    real = (hour <= np.where(np.isnan(half), 24, 12)) & (fields["minute"] < 60) & (second <= 60)
    hour = np.where(np.isnan(half), hour, hour % 12 + 12 * (half - 1))
    return np.where(real, hour * 3600 + fields["minute"] * 60 + second, np.nan)
