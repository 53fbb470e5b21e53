"""A run's folder: model.ckpt, last.ckpt, config.yaml, metrics.csv and results.png."""

import csv
import itertools
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from mlp_torch import checkpoint
from mlp_torch.config_file import RECIPE_TYPES, options_text, read_options
from mlp_torch.engine.course import Epoch
from mlp_torch.ownership import is_picture, require_replaceable, start_of
from mlp_torch.recipe import SHUFFLED, Recipe
from mlp_torch.text import flag

RUNS = Path("checkpoints")
PLACES = ("data", "data_dir", "test")  # these may move between a run's start and its resumption
SCHEMA = ("table", "features", "targets")  # the parts of a checkpoint that say how the data was read and scaled


def agrees(saved: Any, now: Any) -> bool:
    """Whether `now` has all that `saved` has, to rounding. An earlier format has fewer keys."""
    if isinstance(saved, dict):
        return isinstance(now, dict) and all(key in now and agrees(value, now[key]) for key, value in saved.items())
    if isinstance(saved, list):
        return isinstance(now, list) and len(saved) == len(now) and all(map(agrees, saved, now))
    if isinstance(saved, Tensor):
        return isinstance(now, Tensor) and saved.shape == now.shape and saved.allclose(now, 1e-6, 1e-12)
    return bool(saved == now)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path / name for name in ("model.ckpt", "last.ckpt", "config.yaml", "metrics.csv", "results.png")]
        self.model, self.last, self.config, self.metrics, self.picture = self.files
        self.foreign: list[Path] = []  # the files that --force lets a run replace

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep the folder for this process alone. The system holds the lock, so it ends however the process does."""
        lock = FileLock(self.path / ".mlp-torch.lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise FileExistsError(
                f"another run is using {str(self.path)!r}; wait for it, or use another --out"
            ) from None
        except OSError as error:
            cause = "it is a file" if self.path.is_file() else error.strerror
            raise OSError(f"cannot write to {str(self.path)!r} ({cause}); give --out another folder") from error
        try:
            for partial in (partial for file in self.files for partial in checkpoint.partials(file)):
                partial.unlink()  # left by a run that was killed as it wrote
            yield
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()

    def require_ours(self, resume: bool, force: bool, inputs: Sequence[str | None]) -> None:
        """Refuse to replace a run, unless it is being resumed, or any file that is not a part of this one."""
        if (found := [file.name for file in self.files if file.exists()]) and not resume and not force:
            raise FileExistsError(
                f"{str(self.path)!r} already holds a run ({found[0]}), which is never overwritten unless you pass "
                "--force; choose another --out, or continue it with --resume"
            )
        self.foreign = [file for file in self.files if file.is_file() and not (resume and self._is_ours(file))]
        for file in self.foreign:
            require_replaceable(file, lambda _: False, force, inputs)

    def _is_ours(self, file: Path) -> bool:
        """Whether the run in this folder wrote it. Every run first writes its config.yaml."""
        if file == self.last:  # `saved_run` says what is wrong with one that is not
            return True
        if file == self.config:
            return len(self._recorded_options()) > len(RECIPE_TYPES) / 2
        if not self.last.exists() and not self._is_ours(self.config):
            return False
        if file == self.metrics:
            return start_of(file, 100).removeprefix(b"\xef\xbb\xbf").startswith(b"epoch,step,lr,train_loss")
        if file == self.picture:  # which is written only if it is missing
            return self.last.exists() or is_picture(file)
        with suppress(ValueError, OSError):
            model, last = checkpoint.read(self.model), checkpoint.read(self.last)
            return all(agrees(model.get(key), last.get(key)) for key in SCHEMA)
        return False

    def begin(self, recipe: Recipe, size: int) -> None:
        """Record the options, once it is known that there is room for checkpoints of `size` bytes in all."""
        size -= sum(file.stat().st_size for file in (self.model, self.last) if file.exists())
        if size > (free := shutil.disk_usage(self.path).free):
            raise OSError(
                f"the checkpoints need {size / 1e6:,.1f} MB and the disk of {str(self.path)!r} has "
                f"{free / 1e6:,.1f} MB free; make room, or choose another --out"
            )
        for path in self.foreign:
            if path != self.config:
                path.unlink()
        with checkpoint.replacing(self.config, "w", encoding="utf-8") as file:
            file.write(options_text(recipe))

    def clear(self) -> None:
        """Forget a run that did not get through one epoch, so that the same --out can be tried again."""
        for file in (self.last, self.config):
            file.unlink(missing_ok=True)

    def saved_run(self, recipe: Recipe) -> dict[str, Any] | None:
        """What last.ckpt holds, if it is there to be resumed."""
        if not self.last.exists() or self.last in self.foreign:
            if self.config.exists() and self.config not in self.foreign:
                self.require_same(self._recorded_options(), recipe)
            return None
        if "training" not in (content := checkpoint.read(self.last)):
            raise ValueError(f"{str(self.last)!r} holds no training state to resume; use another --out")
        return content

    def write_history(self, history: list[Epoch]) -> None:
        with checkpoint.replacing(self.metrics, "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(history[0])
            writer.writerows([f"{v:.6g}" if isinstance(v, float) else v for v in epoch.values()] for epoch in history)

    def epochs_written(self) -> int:
        with suppress(OSError):
            return len(self.metrics.read_bytes().splitlines()) - 1
        return 0

    def _recorded_options(self) -> dict[str, Any]:
        with suppress(ValueError, OSError):
            return read_options(self.config)
        return {}

    def require_same(self, before: dict[str, Any], recipe: Recipe) -> None:
        for name, now in asdict(recipe).items():
            then = before.get(name, now)
            shuffled = name == "split_by" and (then, now) == (None, SHUFFLED)  # whether that is so, the split will show
            if name not in PLACES and not shuffled and then != now:
                raise ValueError(
                    f"{str(self.path)!r} was started with {name} {then}, not {now}; "
                    f"pass {flag('config', self.config)} to resume it, or use another --out"
                )


@contextmanager
def claimed(out: str | None, data: str, resume: bool, force: bool, inputs: Sequence[str | None]) -> Iterator[RunFolder]:
    """`out`, or a new folder named after the data, locked. Folders made for it go again if nothing is saved."""
    top = Path(out).expanduser() if out else RUNS
    made = [path for path in (top, *top.parents) if not path.exists()]
    folder = RunFolder(top if out else _new_folder(data))
    try:
        with folder.locked():
            folder.require_ours(resume, force, inputs)
            yield folder
    finally:
        with suppress(OSError):  # at the first that is not empty
            for path in made if out else [folder.path, *made]:
                path.rmdir()


def _new_folder(data: str) -> Path:
    """Make the first free one of checkpoints/NAME-1, checkpoints/NAME-2…"""
    name = re.sub(r"[^\w.-]+", "_", Path(data.removesuffix(".gz")).stem)
    for number in itertools.count(1):
        try:
            (path := RUNS / f"{name}-{number}").mkdir(parents=True)
        except FileExistsError:
            if RUNS.is_dir():
                continue
            raise FileExistsError(f"{str(RUNS)!r} is not a folder, so the run cannot go under it; pass --out") from None
        except OSError as error:
            raise OSError(f"cannot make a run's folder under {str(RUNS)!r} ({error.strerror}); pass --out") from error
        break
    return path
