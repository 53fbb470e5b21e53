"""A folder of clouds with a subfolder for each class. Folders named train, val and test may be above or below."""

import os
import warnings
from pathlib import Path

import numpy as np

from mlp_torch.data.clouds.batch import COORDINATES, stacked
from mlp_torch.data.clouds.files import SUFFIXES, read_cloud
from mlp_torch.data.examples import Examples

TEST = {"test", "testing"}
VALIDATION = {"val", "valid", "validation"}
SPLITS = TEST | VALIDATION | {"train", "training"}
COMPANIONS = (".mtl", ".png", ".jpg", ".jpeg", ".md", ".db", ".ini")  # these hold no cloud, so go without a notice


def read_folder(root: Path, test: bool, labelled: bool, most: int, all_channels: bool = True) -> Examples:
    """The files under test/ if `test` and there are any, and otherwise the rest, in the order of their names."""
    files, others = _files(root)
    if not files:
        raise ValueError(
            f"{str(root)!r} holds no {', '.join(SUFFIXES)} file; give a folder with a subfolder of clouds for each "
            "class, or name a data set and pass the folder as --data-dir"
        )
    labels = dict(zip(files, _classes(root, files), strict=True)) if labelled else None
    tested = [file for file in files if _is_test(file)]
    chosen = tested if test and tested else [file for file in files if not _is_test(file)]
    if not chosen:
        raise ValueError(f"{str(root)!r} has only test files; put those to train on in folders named train")
    if passed := [file for file in others if len(file.parts) > 1 and _is_test(file) == _is_test(chosen[0])]:
        warnings.warn(f"{len(passed):,} files of other kinds, such as {str(passed[0])!r}, are not read", stacklevel=2)
    clouds = [read_cloud(root / file, most, all_channels) for file in chosen]
    widths = [cloud.shape[1] for cloud in clouds]
    if min(widths) < max(widths):
        few, many = (f"{str(chosen[widths.index(width)])!r} has {width}" for width in (min(widths), max(widths)))
        if min(widths) < COORDINATES:
            raise ValueError(f"the files' channels differ: {few} and {many}; give every point x, y and z")
        warnings.warn(f"only x, y and z are used, as the files' channels differ: {few} and {many}", stacklevel=2)
        clouds = [cloud[:, :COORDINATES] for cloud in clouds]
    y = np.array([labels[file] for file in chosen]) if labels else None
    held = np.array([any(part.lower() in VALIDATION for part in file.parts[:-1]) for file in chosen])
    names = [file.as_posix() for file in chosen]
    return Examples(stacked(clouds), y, clouds=True, files=names, held=held if 0 < held.sum() < len(held) else None)


def has_test_split(root: Path) -> bool:
    return any(map(_is_test, _files(root)[0]))


def _is_test(file: Path) -> bool:
    return any(part.lower() in TEST for part in file.parts[:-1])


def _files(root: Path) -> tuple[list[Path], list[Path]]:
    """The clouds' paths from the root, and those of other files. What an archiver or a file browser adds is neither."""
    found, seen = [], set()

    def refuse(error: OSError) -> None:
        raise error

    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(folder))
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX")) and os.path.realpath(Path(folder, name)) not in seen
        ]
        found += [Path(folder, name).relative_to(root) for name in names if not name.startswith(".")]
    kinds = [(file, file.suffix.lower()) for file in sorted(found)]
    return [f for f, kind in kinds if kind in SUFFIXES], [f for f, kind in kinds if kind not in SUFFIXES + COMPANIONS]


def _classes(root: Path, files: list[Path]) -> list[str]:
    """Each file's topmost folder, under any one folder that holds them all, as an unpacked archive has."""
    folders = [[part for part in file.parts[:-1] if part.lower() not in SPLITS] for file in files]
    if loose := [file for file, names in zip(files, folders, strict=True) if not names]:
        raise ValueError(
            f"{str(root / loose[0])!r} is in no class's folder; move it into one, such as {root / 'chair'}"
        )
    while len({names[0] for names in folders}) == 1 and all(len(names) > 1 for names in folders):
        folders = [names[1:] for names in folders]
    return [names[0] for names in folders]
