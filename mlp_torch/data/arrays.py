"""NumPy files: an .npz with `x` and `y`, or for prediction an .npz or .npy with x alone."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from mlp_torch.data.clouds.batch import as_clouds
from mlp_torch.data.examples import Examples
from mlp_torch.data.targets import columns_of
from mlp_torch.data.tensors import as_tensor, require_finite

SAVE = "np.savez(path, x=features, y=targets)"
KEYS = {"x": ("x", "X", "points"), "y": ("y", "Y", "labels"), "mask": ("mask",)}
CLOUD_CHANNELS = range(3, 10)


def read_arrays(path: Path, labelled: bool, clouds: bool | None, most: int) -> Examples:
    """`clouds` says whether x holds point clouds, of which `most` points are kept. None leaves that to its shape."""
    try:
        arrays, names = _load(path, ["x", "y"] if labelled else ["x"])
        x = as_tensor("x", arrays["x"])
        if clouds or (clouds is None and x.ndim == 3 and ("points" in names or _like_clouds(x))):
            clouds, x = True, as_clouds((x[None] if x.ndim == 2 and not labelled else x, arrays.get("mask")), most)
        else:
            require_finite("x", x)
        y = columns_of(arrays["y"]) if labelled else None
        if y is not None and len(y) != len(x):
            raise ValueError(f"x has {len(x):,} rows but y has {len(y):,}; give one target per row")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    image = x.dtype == torch.uint8 and x.ndim > 2
    return Examples(x, y, image, _class_names(arrays.get("classes"), y), bool(clouds))


def _like_clouds(x: torch.Tensor) -> bool:
    """Many points of a few channels each. An image or a small grid is nearer to square."""
    return x.dtype != torch.uint8 and x.shape[2] in CLOUD_CHANNELS and x.shape[1] >= 4 * x.shape[2]


def _class_names(names: np.ndarray | None, y: np.ndarray | None) -> list[str] | None:
    """Those under `classes`, if y numbers them."""
    if names is None or y is None or names.ndim != 1 or names.dtype.kind != "U" or y.dtype.kind not in "iu":
        return None
    return names.tolist() if y.shape[1] == 1 and 0 <= y.min() <= y.max() < len(names) else None


def _load(path: Path, needed: list[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The needed arrays and whichever optional ones can be read, and the names that they have in the file."""
    with open(path, "rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            stored = {"x": content} if isinstance(content, np.ndarray) else content
            keys = {name: found[0] for name, known in KEYS.items() if (found := [k for k in known if k in stored])}
            arrays = {name: stored[keys[name]] for name in (*needed, "mask") if name in keys}
        except MemoryError:
            raise
        except Exception as error:  # a damaged file can fail anywhere in the reader
            if "Object arrays" in str(error):
                remedy = "save it again after x.astype(float), and y.astype(str) if y is text"
                raise ValueError(f"it holds Python objects, which are unsafe to load; {remedy}") from error
            raise ValueError(f"it is damaged or is not a NumPy file; save it with {SAVE}") from error
        if missing := [name for name in needed if name not in arrays]:
            others = ", ".join(stored) or "none"
            raise ValueError(f"it has no array named {missing[0]} (it has: {others}); save it with {SAVE}")
        with suppress(Exception):  # the names are only for show
            arrays["classes"] = stored["classes"]
    return arrays, list(keys.values())
