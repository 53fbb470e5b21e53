"""What every source of data gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Examples:
    """Rows as they came, unscaled."""

    x: Any  # a tensor, or `DiskRows`
    y: np.ndarray | None  # None where only predictions are wanted
    image: bool = False  # the columns are pixels, on one scale
    names: list[str] | None = None  # of the classes 0, 1, 2…
    clouds: bool = False  # x is (clouds, points, channels), padded with NaN
    files: list[str] | None = None  # that the rows came from, one each
    held: np.ndarray | None = None  # marks the rows that the source itself sets aside for validation
