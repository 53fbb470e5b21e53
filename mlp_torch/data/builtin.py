"""The data sets that need no download. Every fifth row of each class is in the test split."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from mlp_torch.data.clouds.shapes import shapes
from mlp_torch.data.examples import Examples

Arrays = tuple[np.ndarray, np.ndarray]


def _digits() -> Arrays:
    """8×8 images of handwritten digits; DIGITS.md has the credit."""
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.uint8)
    return table[:, :-1].reshape(-1, 8, 8), table[:, -1].astype(np.int64)


def _xor() -> Arrays:
    """Points scattered round the corners of the unit square, labelled 1 where the corner's coordinates differ."""
    corners = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], 250, axis=0)
    return corners + _noise(corners.shape, 0.1), corners[:, 0] ^ corners[:, 1]


def _spirals() -> Arrays:
    """Two arms that wind twice round each other."""
    arm, radius = np.repeat([0, 1], 1000), np.tile(np.linspace(0.1, 1, 1000), 2)
    angle = (radius - 0.1) / 0.9 * 4 * np.pi + arm * np.pi
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return points + _noise(points.shape, 0.025), arm


def _noise(shape: tuple[int, ...], spread: float) -> np.ndarray:
    return np.random.RandomState(0).normal(0, spread, shape)  # the generator whose stream NumPy promises to keep


BUILT_IN: dict[str, Callable[[], Arrays]] = {"digits": _digits, "xor": _xor, "spirals": _spirals, "shapes": shapes}


def read_built_in(name: str, test: bool) -> Examples:
    x, y = BUILT_IN[name]()
    held = np.zeros(len(y), dtype=bool)
    for label in np.unique(y):
        held[np.flatnonzero(y == label)[4::5]] = True
    return Examples(torch.from_numpy(x[held == test]), y[held == test], image=name == "digits", clouds=name == "shapes")
