"""The `shapes` data set: points on the surfaces of six solids, each stretched and turned in its own way."""

import numpy as np

from mlp_torch.data.clouds.files import on_triangles

CLOUDS, POINTS = 250, 256  # for each solid, and in each cloud

_ARC = np.linspace(0, np.pi, 13)
_ROD, _SPIKE = ([0, 1, 1, 0], [-1, -1, 1, 1]), ([0, 1, 0], [-1, -1, 1])
# Each solid is an outline of radii and heights, taken round the z axis in so many steps.
SOLIDS = {
    "box": (_ROD, 4),
    "cone": (_SPIKE, 24),
    "cylinder": (_ROD, 24),
    "pyramid": (_SPIKE, 4),
    "sphere": ((np.sin(_ARC), -np.cos(_ARC)), 24),
    "torus": ((1 + 0.35 * np.cos(2 * _ARC), 0.35 * np.sin(2 * _ARC)), 24),
}


def shapes() -> tuple[np.ndarray, np.ndarray]:
    chance, clouds = np.random.RandomState(0), []  # the generator whose stream NumPy promises to keep
    for outline, steps in SOLIDS.values():
        triangles = _revolved(np.array(outline[0]), np.array(outline[1]), steps)
        for _ in range(CLOUDS):
            points = on_triangles(triangles * chance.uniform(0.8, 1.2, 3), POINTS, chance)
            turned = (points[:, 0] + 1j * points[:, 1]) * np.exp(1j * chance.uniform(0, 2 * np.pi))
            clouds.append(np.stack([turned.real, turned.imag, points[:, 2]], 1) + chance.normal(0, 0.01, points.shape))
    return np.array(clouds, dtype=np.float32), np.repeat(list(SOLIDS), CLOUDS)


def _revolved(radii: np.ndarray, heights: np.ndarray, steps: int) -> np.ndarray:
    """The surface as (triangles, 3 corners, 3)."""
    angles = np.linspace(0, 2 * np.pi, steps + 1)[:, None] + np.pi / steps
    grid = np.stack(np.broadcast_arrays(radii * np.cos(angles), radii * np.sin(angles), heights), 2)
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    return np.stack([np.stack([a, b, c], 2), np.stack([a, c, d], 2)]).reshape(-1, 3, 3)
