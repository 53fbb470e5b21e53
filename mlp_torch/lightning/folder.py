"""A run's folder: model.ckpt, last.ckpt, config.yaml, metrics.csv and results.png."""

import csv
import itertools
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from mlp_torch import checkpoint
from mlp_torch.engine.course import Epoch
from mlp_torch.recipe import Recipe

RUNS = Path("checkpoints")
PLACES = ("data", "data_dir", "test")  # these may move between a run's start and its resumption


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path / name for name in ("model.ckpt", "last.ckpt", "config.yaml", "metrics.csv", "results.png")]
        self.model, self.last, self.config, self.metrics, self.picture = self.files

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep the folder for this process alone. The system holds the lock, so it ends however the process does."""
        lock = FileLock(self.path / ".lock", timeout=0)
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

    def require_unused(self) -> None:
        if found := [file.name for file in self.files if file.exists()]:
            raise FileExistsError(
                f"{str(self.path)!r} already holds a run ({found[0]}), which is never overwritten; "
                "choose another --out, or continue it with --resume"
            )

    def begin(self, recipe: Recipe, size: int) -> None:
        """Record the options, once it is known that there is room for checkpoints of `size` bytes in all."""
        size -= sum(file.stat().st_size for file in (self.model, self.last) if file.exists())
        if size > (free := shutil.disk_usage(self.path).free):
            raise OSError(
                f"the checkpoints need {size / 1e6:,.1f} MB and the disk of {str(self.path)!r} has "
                f"{free / 1e6:,.1f} MB free; make room, or choose another --out"
            )
        with checkpoint.replacing(self.config, "w", encoding="utf-8") as file:
            yaml.safe_dump(asdict(recipe), file, sort_keys=False, allow_unicode=True)

    def clear(self) -> None:
        """Forget a run that did not get through one epoch, so that the same --out can be tried again."""
        for file in (self.last, self.config):
            file.unlink(missing_ok=True)

    def saved_state(self, recipe: Recipe, fingerprint: str) -> dict[str, Any] | None:
        """The course's state in last.ckpt, if that is there and is of this recipe and data."""
        if not self.last.exists():
            if self.model.exists():
                raise FileExistsError(f"{str(self.path)!r} has a model but no last.ckpt to resume; use another --out")
            if self.config.exists():
                self._require_same(self._recorded_options(), recipe)
            return None
        training = checkpoint.read(self.last).get("training")
        if training is None:
            raise ValueError(f"{str(self.last)!r} holds no training state to resume; use another --out")
        with checkpoint.incomplete(self.last):
            before, same_data, state = (
                dict(training["recipe"]),
                str(training["fingerprint"]) == fingerprint,
                dict(training["loop"]),
            )
        if not same_data:
            raise ValueError(f"{str(self.path)!r} was trained on other data than {recipe.data!r}; use another --out")
        self._require_same(before, recipe)
        return state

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
        with suppress(yaml.YAMLError):
            if isinstance(options := yaml.safe_load(self.config.read_bytes()), dict):
                return options
        raise ValueError(f"{str(self.config)!r} is not a run's options, and is never overwritten; use another --out")

    def _require_same(self, before: dict[str, Any], recipe: Recipe) -> None:
        for name, now in asdict(recipe).items():
            if name not in PLACES and (isinstance(then := before.get(name, now), Tensor) or then != now):
                raise ValueError(
                    f"{str(self.path)!r} was started with {name} {then}, not {now}; "
                    f"pass --config {self.config} to resume it, or use another --out"
                )


@contextmanager
def claimed(out: str | None, data: str, resume: bool) -> Iterator[RunFolder]:
    """`out`, or a new folder named after the data, locked. Folders made for it go again if nothing is saved."""
    top = Path(out).expanduser() if out else RUNS
    made = [path for path in (top, *top.parents) if not path.exists()]
    folder = RunFolder(top if out else _new_folder(data))
    try:
        with folder.locked():
            if not resume:
                folder.require_unused()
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
