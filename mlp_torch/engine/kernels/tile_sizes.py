"""The size of each kernel's tiles. `make gpu` times the candidates, and prints a table that can replace this one."""

from typing import NamedTuple

MOST_SHARED_BYTES = 99 * 1024  # what a consumer card gives one program


class Tile(NamedTuple):
    """One program computes `rows` × `columns` of a matrix product, and adds up `depth` of its terms at a time."""

    rows: int
    columns: int
    depth: int
    warps: int


Tiles = dict[tuple[str, str], tuple[Tile, Tile]]

# For each kernel and precision, the tile for little work, and the tile for work that fills the GPU. "ieee" is full
# float32, which has no tensor cores and holds its operands in registers, so it needs a smaller depth.
TILES: Tiles = {
    ("forward", "tf32"): (Tile(16, 32, 128, 4), Tile(64, 64, 32, 8)),
    ("head", "tf32"): (Tile(16, 32, 128, 4), Tile(16, 32, 128, 4)),
    ("backward", "tf32"): (Tile(16, 32, 128, 4), Tile(64, 64, 32, 8)),
    ("update", "tf32"): (Tile(32, 32, 128, 4), Tile(64, 64, 32, 8)),
    ("forward", "ieee"): (Tile(16, 32, 64, 4), Tile(64, 64, 16, 8)),
    ("head", "ieee"): (Tile(16, 32, 64, 4), Tile(16, 32, 64, 4)),
    ("backward", "ieee"): (Tile(16, 32, 64, 4), Tile(64, 64, 16, 8)),
    ("update", "ieee"): (Tile(32, 32, 32, 4), Tile(64, 64, 16, 8)),
}
