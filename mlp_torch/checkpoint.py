"""Checkpoint files: tensors and plain values only, read with `weights_only=True`. See docs/checkpoints.md."""

import os
import stat
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils.serialization import config as serialization

FORMAT = 2  # which adds keys to format 1; a file that lacks them is read as format 1 was
FORMAT_KEY = "mlp_torch_format"


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A checkpoint of ours, with its tensors on the CPU."""
    if not Path(path).is_file():
        raise FileNotFoundError(
            f"there is no checkpoint at {str(path)!r}; `train` writes model.ckpt in the run's folder"
        )
    content = plain_values(path)
    if not isinstance(content, dict) or FORMAT_KEY not in content:
        raise ValueError(f"{str(path)!r} was not saved by mlp_torch; use the model.ckpt that `train` wrote")
    require_format(content[FORMAT_KEY], repr(str(path)))
    return content


def plain_values(path: str | os.PathLike[str]) -> Any:
    """What any file that torch saved holds, if it is whole and holds no code."""
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            if zipfile.ZipFile(file).testzip():  # torch itself would read changed numbers without a word
                raise ValueError("a checksum is wrong")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can fail anywhere in the reader
            raise ValueError(
                f"{str(path)!r} is damaged, or is not a checkpoint of tensors and plain values; "
                "use the one that training wrote"
            ) from error


def require_format(found: object, name: str) -> None:
    if type(found) is not int or not 1 <= found <= FORMAT:
        raise ValueError(f"{name} has format {found!r} and this version reads formats 1 to {FORMAT}; upgrade mlp_torch")


def write(content: dict[str, Any], path: str | os.PathLike[str]) -> None:
    with replacing(path, "wb") as file, serialization.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        torch.save({FORMAT_KEY: FORMAT, **content}, file)


@contextmanager
def incomplete(path: str | os.PathLike[str]) -> Iterator[None]:
    """Around code that takes a checkpoint's content apart, where a wrong value can fail in any way."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise ValueError(f"{str(path)!r} is incomplete or altered ({cause}); use the one that `train` wrote") from error


def partials(path: Path) -> list[Path]:
    """What `replacing` left beside `path` if its process was killed."""
    return list(path.parent.glob(f".{path.name}." + "[0-9a-f]" * 8))


@contextmanager
def replacing(path: str | os.PathLike[str], mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open a sibling of `path` that takes its place only once it is whole, so a failed write loses nothing.

    A file that is replaced keeps its permissions, and one that is write-protected is not replaced.
    """
    path = Path(path).resolve()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    permissions = stat.S_IMODE(path.stat().st_mode) if path.is_file() else None
    if permissions is not None and not (permissions & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"{str(path)!r} is write-protected; make it writable, or choose another name")
    try:
        with open(
            partial, mode, opener=lambda name, flags: os.open(name, flags, permissions or 0o666), **options
        ) as file:
            if permissions is not None:  # exactly, whatever the umask
                os.chmod(partial, permissions)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"cannot write {str(path)!r} ({cause}); check the folder and its free space") from error
    finally:
        partial.unlink(missing_ok=True)
