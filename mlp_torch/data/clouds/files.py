"""One cloud from one file: text, NumPy, or a mesh or cloud that trimesh reads."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from mlp_torch.data.clouds.batch import cleaned
from mlp_torch.data.encodings import encoding_of

MESHES = (".off", ".ply", ".obj", ".stl")
SUFFIXES = (".xyz", ".npy", *MESHES)
NORMALS, COLOURS = ("nx", "ny", "nz"), ("red", "green", "blue")
UNUSED = {"x", "y", "z", "alpha", "s", "t", "u", "v", "texture_u", "texture_v"}  # the last only place a texture


def read_cloud(path: Path, most: int, all_channels: bool = True) -> np.ndarray:
    """(points, channels), of at most `most` points. A mesh gives that many, spread evenly over its surface.

    Without `all_channels`, a .ply file gives only its coordinates and, if it is a cloud, its colours.
    """
    suffix = path.suffix.lower()
    try:
        if not path.stat().st_size:
            raise ValueError("it is empty; leave it out")
        cloud = cleaned(
            _sampled(path, most, all_channels)
            if suffix in MESHES
            else _text(path)
            if suffix == ".xyz"
            else _array(path),
            most,
        )
        if cloud.shape[1] > max(cloud.shape[0], 16) or cloud.shape[1] < 2:
            raise ValueError(
                f"it must have a row for each point, such as x y z, but it is {cloud.shape[0]}×{cloud.shape[1]}"
            )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return cloud


def _array(path: Path) -> np.ndarray:
    with open(path, "rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # a damaged file can fail anywhere in the reader
            raise ValueError("it is damaged or is not an array of numbers; save it with np.save") from error


def _text(path: Path) -> np.ndarray:
    """A point on each line. Comments, titles and a count are passed over; a header may put x, y and z in any order."""
    content = path.read_bytes()
    text = content.decode(encoding_of(content)).removeprefix("\ufeff")
    lines = [
        (n, line.partition("#")[0].replace('"', "").strip(" \t,;\x1a")) for n, line in enumerate(text.splitlines(), 1)
    ]
    lines = [(n, line) for n, line in lines if line and not line.startswith("//")]
    # Commas separate the numbers, unless something else does: then they are decimal ones.
    decimal = any(re.search(r";|\d\s+[-+\d]", line) for _, line in lines[2:3] or lines[-1:])
    rows = [(n, line.replace(",", "." if decimal else " ").replace(";", " ").split()) for n, line in lines]
    first = next((place for place, (_, cells) in enumerate(rows) if _like_a_point(cells)), None)
    if first is None:
        raise ValueError("it has no line of numbers, such as 0.5 1.2 -3; leave it out, or save it as x y z text")
    try:
        points = np.array([cells for _, cells in rows[first:]], dtype=float)
    except ValueError:
        width = Counter(len(cells) for _, cells in rows[first:]).most_common(1)[0][0]
        line, cells = next((n, cells) for n, cells in rows[first:] if len(cells) != width or not _numbers(cells))
        raise ValueError(
            f"line {line} is not {width} numbers but {' '.join(cells)[:60]!r}; mend or delete it"
        ) from None
    names = [name.lower() for name in rows[first - 1][1]] if first else []
    if len(names) != points.shape[1]:
        return points
    return points[:, np.argsort([{"x": 0, "y": 1, "z": 2}.get(name, 3) for name in names], kind="stable")]


def _like_a_point(cells: list[str]) -> bool:
    """Mostly numbers, so that a damaged first point is not taken for a title."""
    return sum(_numbers([cell]) for cell in cells) > max(1, len(cells) / 2)


def _numbers(cells: list[str]) -> bool:
    try:
        np.array(cells, dtype=float)
    except ValueError:
        return False
    return True


def _sampled(path: Path, count: int, all_channels: bool) -> np.ndarray:
    try:
        import trimesh
    except ImportError:
        raise ValueError("reading it needs trimesh; run pip install trimesh") from None
    try:
        parts: list[Any] = trimesh.load_scene(path, process=False, skip_materials=True).dump()
        if all_channels and len(parts) == 1 and (properties := _ply_properties(parts[0])):
            points = np.column_stack([parts[0].vertices, *properties.values()])
            if len(faces := getattr(parts[0], "faces", ())):
                points = on_triangles(points[faces], count, np.random.RandomState(0))
                if tuple(properties)[:3] == NORMALS:  # between the corners, a normal is no longer of length 1
                    points[:, 3:6] /= np.linalg.norm(points[:, 3:6], axis=1, keepdims=True).clip(min=1e-30)
            return points
        triangles = [np.asarray(part.triangles) for part in parts if len(getattr(part, "faces", ()))]
        if triangles:
            return on_triangles(np.concatenate(triangles), count, np.random.RandomState(0))
        points = np.concatenate([np.asarray(part.vertices) for part in parts] or [np.zeros((0, 3))])
        colours = np.asarray(getattr(parts[0], "colors", ())) if len(parts) == 1 else np.zeros(0)
        return np.hstack([points, colours[:, :3]]) if len(colours) == len(points) > 0 else points
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the reader
        raise ValueError(f"it cannot be read as a mesh or a cloud ({error}); export it again") from error


def _ply_properties(part: Any) -> dict[str, np.ndarray]:
    """What a .ply file gives for each point besides its place: normals first, then colours, then the rest by name."""
    vertex = part.metadata.get("_ply_raw", {}).get("vertex", {})
    names = [name for name, kind in vertex.get("properties", {}).items() if "$LIST" not in kind and name not in UNUSED]
    first = [name for name in (*NORMALS, *COLOURS) if name in names]
    found = {name: np.asarray(vertex["data"][name], float).reshape(-1) for name in first + sorted({*names} - {*first})}
    return {name: values for name, values in found.items() if len(values) == len(part.vertices)}


def on_triangles(triangles: np.ndarray, count: int, chance: np.random.RandomState) -> np.ndarray:
    """Points drawn evenly by area from (triangles, 3 corners, channels), whose first three channels are the place."""
    edges = triangles[:, 1:] - triangles[:, :1]
    areas = np.linalg.norm(np.cross(edges[:, 0, :3], edges[:, 1, :3]), axis=1)
    if not 0 < areas.sum() < np.inf:
        raise ValueError("its faces have no area, or corners that are not finite")
    chosen, along = chance.choice(len(areas), count, p=areas / areas.sum()), chance.random_sample((count, 2))
    along = np.where(along.sum(1, keepdims=True) > 1, 1 - along, along)  # fold the parallelogram's far half back
    return triangles[chosen, 0] + (along[:, :, None] * edges[chosen]).sum(1)
