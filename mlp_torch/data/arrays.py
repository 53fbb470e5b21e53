"""NumPy files: an .npz with `x` and `y`, or an x.npy beside a y.npy. A large x stays on the disk."""

import math
import os
import re
import struct
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from mlp_torch.data.clouds.batch import as_clouds
from mlp_torch.data.disk import stored
from mlp_torch.data.examples import Examples
from mlp_torch.data.targets import columns_of
from mlp_torch.data.tensors import require_finite

SAVE = "np.savez(path, x=features, y=targets)"
KEYS = {"x": ("x", "X", "points"), "y": ("y", "Y", "labels"), "mask": ("mask",)}
MAPPED_BYTES = 2**28


def read_arrays(path: Path, labelled: bool, clouds: bool | None, most: int) -> Examples:
    """`clouds` says whether x holds point clouds, of which `most` points are kept.

    With None, it does if it is named `points` or has a mask. A shape alone cannot tell a cloud from a time series.
    """
    try:
        arrays, names = _load(path, ["x", "y"] if labelled else ["x"])
        x: Any = stored("x", arrays["x"])
        if clouds or (clouds is None and x.ndim == 3 and ("points" in names or "mask" in names)):
            clouds, x = (
                True,
                as_clouds(
                    (arrays["x"][None] if x.ndim == 2 and not labelled else arrays["x"], arrays.get("mask")), most
                ),
            )
        elif isinstance(x, torch.Tensor):
            if clouds is None and x.ndim == 3 and x.isnan().all(2).any():
                raise ValueError("x holds rows of NaN; if those pad point clouds, pass --model pointnet")
            require_finite("x", x)
        y = columns_of(arrays["y"]) if labelled else None
        if y is not None and len(y) != len(x):
            raise ValueError(f"x has {len(x):,} rows but y has {len(y):,}; give one target per row")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    image = x.dtype == torch.uint8 and x.ndim > 2
    return Examples(x, y, image, _class_names(arrays.get("classes"), y), bool(clouds))


def _class_names(names: np.ndarray | None, y: np.ndarray | None) -> list[str] | None:
    """Those under `classes`, if y numbers them."""
    if names is None or y is None or names.ndim != 1 or names.dtype.kind != "U" or y.dtype.kind not in "iu":
        return None
    return names.tolist() if y.shape[1] == 1 and 0 <= y.min() <= y.max() < len(names) else None


def _load(path: Path, needed: list[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The needed arrays and whichever optional ones can be read, and the names that they have in the file."""
    with open(path, "rb") as file:
        try:
            is_archive = file.read(2) == b"PK"
            file.seek(0)
            held: Any = np.load(file, allow_pickle=False) if is_archive else {"x": _array(file)}
            keys = {name: found[0] for name, known in KEYS.items() if (found := [k for k in known if k in held])}
            arrays = {name: held[keys[name]] for name in (*needed, "mask") if name in keys and name != "x"}
            if "x" in keys:
                arrays["x"] = _member(held, keys["x"], file) if is_archive else held["x"]
        except Exception as error:  # a damaged file can fail anywhere in the reader
            if "Object arrays" in str(error):
                remedy = "save it again after x.astype(float), and y.astype(str) if y is text"
                raise ValueError(f"it holds Python objects, which are unsafe to load; {remedy}") from error
            if isinstance(error, MemoryError):
                raise ValueError(f"it is too large to unpack; save it uncompressed, with {SAVE}") from error
            raise ValueError(f"it is damaged or is not a NumPy file; save it with {SAVE}") from error
        if not is_archive and "y" in needed:
            arrays["y"] = _load(_targets_beside(path), ["x"])[0]["x"]
        if missing := [name for name in needed if name not in arrays]:
            others = ", ".join(held) or "none"
            raise ValueError(f"it has no array named {missing[0]} (it has: {others}); save it with {SAVE}")
        with suppress(Exception):  # the names are only for show
            arrays["classes"] = held["classes"]
    return arrays, list(keys.values())


def _targets_beside(path: Path) -> Path:
    """y.npy for x.npy, y_train.npy for X_train.npy, and so on."""
    names = [re.sub(r"(?<![A-Za-z])[xX](?![A-Za-z])", letter, path.name, count=1) for letter in "yY"]
    found = [path.with_name(name) for name in names if name != path.name and path.with_name(name).is_file()]
    if not found:
        beside = names[0] if names[0] != path.name else "y.npy, with this file named x.npy"
        raise ValueError(f"it has no array named y; save the targets beside it as {beside}, or both with {SAVE}")
    return found[0]


def _member(archive: Any, key: str, file: IO[bytes]) -> np.ndarray:
    """An uncompressed array lies in an .npz just as it would in an .npy."""
    entry = archive.zip.getinfo(f"{key}.npy")
    if entry.compress_type != zipfile.ZIP_STORED or entry.file_size < MAPPED_BYTES:
        return archive[key]
    file.seek(entry.header_offset + 26)  # where the entry's header gives the lengths of its two last fields
    file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
    return _array(file)


def _array(file: IO[bytes]) -> np.ndarray:
    """The array that starts here: read, or if it is large, mapped."""
    start, npy = file.tell(), np.lib.format
    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = header(file)
    if dtype.hasobject or math.prod(shape) * dtype.itemsize < MAPPED_BYTES:
        file.seek(start)
        return npy.read_array(file, allow_pickle=False)
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if by_columns else "C")  # type: ignore[call-overload]
