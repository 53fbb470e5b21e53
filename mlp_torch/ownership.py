"""Tells the files that our commands wrote from all others, which are replaced only when `--force` is given."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

PICTURE_MARK = "Plotted by mlp-torch"  # in the metadata of each plot
DRAWING_START = '<svg xmlns="http://www.w3.org/2000/svg" class="mlp"'
PAGE_START = "<!doctype html>\n<!-- Drawn by mlp-torch -->"
MOST_BYTES = 2**26  # no picture of ours is larger


def require_replaceable(
    path: str | os.PathLike[str], ours: Callable[[Path], bool], force: bool, inputs: Iterable[str | None] = ()
) -> None:
    """Refuse to write to `path` if that would destroy someone else's file. Its `inputs` are never replaced."""
    path = Path(path)
    if not path.is_file() or not path.stat().st_size:
        return
    for name in filter(None, inputs):
        if (source := Path(name).expanduser()).is_file() and source.samefile(path):
            raise FileExistsError(f"writing {str(path)!r} would replace this command's own input; choose another --out")
    if not force and not ours(path):
        raise FileExistsError(
            f"writing {str(path)!r} would replace a file that this command did not write; "
            "choose another --out, or pass --force"
        )


def is_picture(path: Path) -> bool:
    content = start_of(path, MOST_BYTES)
    if content.startswith(b"%PDF"):  # whose own metadata comes just before its index; a figure's would come earlier
        return PICTURE_MARK.encode() in content.rpartition(b"\nxref")[0][-512:]
    if content.startswith((b"\x89PNG", b"<?xml")):
        return PICTURE_MARK.encode() in content[:2048]
    return content.replace(b"\r", b"").startswith((DRAWING_START.encode(), PAGE_START.encode()))


def start_of(path: Path, size: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(size)
