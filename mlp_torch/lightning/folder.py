"""A run's folder: model.ckpt, last.ckpt, config.yaml, metrics.csv and results.png."""

import csv
import itertools
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from mlp_torch import checkpoint
from mlp_torch.engine.loop import Epoch
from mlp_torch.recipe import Recipe

RUNS = Path("checkpoints")
PLACES = ("data", "data_dir", "test")  # these may move between a run's start and its resumption


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path / name for name in ("model.ckpt", "last.ckpt", "config.yaml", "metrics.csv", "results.png")]
        self.model, self.last, self.config, self.metrics, self.picture = self.files

    def require_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"{str(self.path)!r} is a file; give --out a folder")
        if found := [file.name for file in self.files if file.exists()]:
            raise FileExistsError(
                f"{str(self.path)!r} already holds a run ({found[0]}), which is never overwritten; "
                "choose another --out, or continue it with --resume"
            )

    def claim(self, recipe: Recipe) -> None:
        """Start a run here. Of two that try at once, only one can create config.yaml."""
        self.require_unused()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with open(self.config, "x", encoding="utf-8") as file:
                yaml.safe_dump(asdict(recipe), file, sort_keys=False, allow_unicode=True)
        except OSError as error:
            raise OSError(f"cannot write to {str(self.path)!r} ({error.strerror}); choose another --out") from error

    def release(self) -> None:
        """Give up a claim under which nothing was trained, so that the same --out can be tried again."""
        self.config.unlink()
        with suppress(OSError):
            self.path.rmdir()

    def saved_state(self, recipe: Recipe, fingerprint: str) -> dict[str, Any] | None:
        """The loop's state in last.ckpt, if that is there and is of this recipe and data."""
        if not self.last.exists():
            if self.model.exists():
                raise FileExistsError(f"{str(self.path)!r} has a model but no last.ckpt to resume; use another --out")
            before, state = yaml.safe_load(self.config.read_text(encoding="utf-8")) or {}, None
        else:
            training = checkpoint.read(self.last).get("training")
            if training is None:
                raise ValueError(f"{str(self.last)!r} holds no training state to resume; use another --out")
            before, state = training["recipe"], training["loop"]
            if training["fingerprint"] != fingerprint:
                raise ValueError(
                    f"{str(self.path)!r} was trained on other data than {recipe.data!r}; use another --out"
                )
        for name, now in asdict(recipe).items():
            if name not in PLACES and before.get(name, now) != now:
                raise ValueError(
                    f"{str(self.path)!r} was started with {name} {before.get(name)}, not {now}; "
                    f"pass --config {self.config} to resume it, or use another --out"
                )
        return state

    def write_history(self, history: list[Epoch]) -> None:
        with checkpoint.replacing(self.metrics, "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(history[0])
            writer.writerows([f"{v:.6g}" if isinstance(v, float) else v for v in epoch.values()] for epoch in history)


def new_folder(recipe: Recipe) -> RunFolder:
    """Claim the first free one of checkpoints/NAME-1, checkpoints/NAME-2…"""
    name = re.sub(r"[^\w.-]+", "_", Path(recipe.data.removesuffix(".gz")).stem)
    for number in itertools.count(1):
        try:
            (path := RUNS / f"{name}-{number}").mkdir(parents=True)
        except FileExistsError:
            if RUNS.is_dir():
                continue
            raise FileExistsError(f"{str(RUNS)!r} is a file, so the run cannot go under it; pass --out") from None
        break
    (folder := RunFolder(path)).claim(recipe)
    return folder
