"""Turns the command line's DATA, a name or a path, into examples."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mlp_torch.checks import one_of
from mlp_torch.data.arrays import read_arrays
from mlp_torch.data.builtin import BUILT_IN, read_built_in
from mlp_torch.data.clouds.batch import as_clouds, stacked
from mlp_torch.data.clouds.files import SUFFIXES, read_cloud
from mlp_torch.data.clouds.folders import has_test_split, read_folder
from mlp_torch.data.examples import Examples
from mlp_torch.data.vision import VISION, read_vision
from mlp_torch.recipe import POINTS, Reading

NAMES = (*BUILT_IN, *VISION)
WORKBOOKS, PARQUET = (".xlsx", ".xlsm", ".xls"), (".parquet", ".pq")


def name_of(source: str) -> str | None:
    """The data set that `source` names, or None if it is a path."""
    path = Path(source).expanduser()
    try:
        return one_of("DATA", source, NAMES)
    except ValueError as error:
        if path.exists():
            return None
        if path.suffix or path.name != source:
            raise FileNotFoundError(f"there is no file {source!r}; check the path") from None
        raise ValueError(f"there is no file {source!r}, and as a name, {error}") from None


def has_test_rows(source: str) -> bool:
    """Whether the source has a test split of its own."""
    return bool(name_of(source)) or ((path := Path(source).expanduser()).is_dir() and has_test_split(path))


def unused_options(reading: Reading, source: Any, table: bool = False) -> dict[str, str]:
    """The options that were given but mean nothing for this source, each with what it is for."""
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    suffix = Path(path or "").suffix.lower()
    uses = {
        "data_dir": (not table and str(path).lower().replace("_", "-") in VISION, ", ".join(VISION)),
        "sheet": (table and suffix in WORKBOOKS, "a workbook"),
        "encoding": (table and path is not None and suffix not in WORKBOOKS + PARQUET, "a table in a text file"),
    }
    given = {f.name: uses.get(f.name, (table, "a table")) for f in fields(Reading) if getattr(reading, f.name)}
    return {name: purpose for name, (used, purpose) in given.items() if not used}


def require_used(reading: Reading, *sources: Any, table: bool = False) -> None:
    """Refuse an option that would be ignored for every one of these sources."""
    first, *others = (unused_options(reading, source, table) for source in sources)
    for name, purpose in first.items():
        if all(name in unused for unused in others):
            raise ValueError(f"--{name.replace('_', '-')} is for {purpose}, so it has no use here; drop it")


def reading_for(reading: Reading, source: Any, table: bool) -> Reading:
    """Those of the options that mean something for this source."""
    unused = unused_options(reading, source, table)
    return Reading(**{f.name: getattr(reading, f.name) for f in fields(Reading) if f.name not in unused})


def read(
    source: str,
    test: bool = False,
    data_dir: str | None = None,
    labelled: bool = True,
    clouds: bool | None = None,
    points: int = POINTS,
    all_channels: bool = True,
) -> Examples:
    """A file's rows, or the training or test split of a named set or a folder.

    `clouds` says whether to read point clouds, of at most `points` points. None leaves that to the source.
    """
    path = Path(source).expanduser()
    if name := name_of(source):
        if name == "shapes" and path.is_dir():
            raise ValueError(f"{source!r} is both a built-in set and a folder here; for the folder, write ./{source}")
        found = read_built_in(name, test) if name in BUILT_IN else read_vision(name, test, data_dir)
        if clouds and not found.clouds:
            raise ValueError(f"{name} does not hold point clouds, which a PointNet needs; try shapes, or your own")
        return (
            replace(found, x=as_clouds(found.x, points))
            if found.clouds and clouds is not False
            else replace(found, clouds=False)
        )
    if path.suffix.lower() in (".npz", ".npy") and not path.is_dir():
        return read_arrays(path, labelled, clouds, points)
    if not path.is_dir() and path.suffix.lower() not in SUFFIXES:
        raise ValueError(
            f"{source!r} is not an .npz file; to train on a table, name the column to predict with --target"
        )
    if clouds is False:
        raise ValueError(
            f"{source!r} is read as point clouds, which need a PointNet; "
            "if it holds a data set's files, name the set and pass the folder as --data-dir"
        )
    if path.is_dir():
        return read_folder(path, test, labelled, points, all_channels)
    if labelled:
        raise ValueError(f"{source!r} is one cloud without a label; give a folder with a subfolder for each class")
    return Examples(stacked([read_cloud(path, points, all_channels)]), None, clouds=True, files=[path.name])
