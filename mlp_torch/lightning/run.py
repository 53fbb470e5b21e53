"""A training that is saved in a folder as it goes, and can be resumed from there."""

import hashlib
import json
import signal
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback

from mlp_torch import checkpoint
from mlp_torch.data.disk import blocks
from mlp_torch.data.examples import Examples
from mlp_torch.data.split import Split
from mlp_torch.engine.course import DivergedError
from mlp_torch.explain import figures
from mlp_torch.lightning.folder import SCHEMA, RunFolder, agrees
from mlp_torch.lightning.trainer import run_course
from mlp_torch.lightning.training import Training

SAVE_SECONDS = 3.0


class Run(Callback):
    """Joins a training to the locked folder that it starts or goes on in."""

    def __init__(self, training: Training, folder: RunFolder) -> None:
        self.training, self.course, self.folder = training, training.course, folder
        self.fingerprint, self._saved_at = _fingerprint(training.examples), -SAVE_SECONDS
        self._unwritten: set[Path] = set()
        self.split = _split_fingerprint(training.split)
        if (content := folder.saved_run(training.recipe)) is not None:
            self._resume(content)
        self.done = self.course.finished and folder.model.exists() and not folder.foreign  # before this process
        if not self.done:
            # last.ckpt has the members' state and a model, and is written beside the last one; model.ckpt likewise.
            members = self.course.members
            folder.begin(training.recipe, 2 * sum(t.nbytes for t in members.tensors()) + 4 * members.values.nbytes)

    def _resume(self, content: dict[str, Any]) -> None:
        """With other rows held out, or other columns, the run's scores would be false."""
        training, folder, format_1 = self.training, self.folder, content[checkpoint.FORMAT_KEY] == 1
        with checkpoint.incomplete(folder.last):
            saved = content["training"]
            options, data, loop = dict(saved["recipe"]), str(saved["fingerprint"]), dict(saved["loop"])
            json.dumps(options)  # fails unless they are plain values, which can be compared
            same_split = _format_1_trained_alike(training) if format_1 else str(saved["split"]) == self.split
            same_schema = agrees(
                {key: content[key] for key in SCHEMA if key in content}, training.predictor().content()
            )
        name, remedy = repr(str(folder.path)), "use another --out"
        if format_1:
            remedy += ". An earlier version started it, and CHANGELOG.md lists the defaults that have changed since"
        if data != (_fingerprint(training.examples, as_text=True) if format_1 else self.fingerprint):
            raise ValueError(f"{name} was trained on other data than {training.recipe.data!r}; {remedy}")
        folder.require_same(options, training.recipe)
        if not same_split:
            raise ValueError(f"{name} was started with another split into training and validation rows; {remedy}")
        if not same_schema:
            raise ValueError(f"{name} was started with other columns, categories, labels or scaling; {remedy}")
        with checkpoint.incomplete(folder.last):
            self.course.load_state_dict(loop)

    def train(self, callbacks: Sequence[Callback] = ()) -> signal.Signals | None:
        """Train what is left, and save. Returns the signal that cut it short, if one did."""
        training, course, folder = self.training, self.course, self.folder
        if self.done and not training.cluster.launcher:  # whose other processes wait to hear so
            self._complete_reports()
            return None
        try:
            with training.cluster.workers(folder.config) as cluster:
                interruption = run_course(course, callbacks=[self, *callbacks], cluster=cluster)
        except DivergedError as error:
            if not course.history:
                folder.clear()
                raise
            self._write_history()
            if course.scorer:
                training.predictor().save(folder.model)
                raise DivergedError(f"{error}. The best epoch before that is in {folder.model}") from None
            raise
        if not self.done:
            self._save()
        if course.finished:
            self._complete_reports()
        return None if course.finished else interruption or signal.SIGTERM  # which another process was sent

    def on_train_batch_end(self, *_: Any) -> None:
        if time.monotonic() - self._saved_at >= SAVE_SECONDS and not self.course.finished:
            self._save()

    def _save(self) -> None:
        course, folder = self.course, self.folder
        course.require_finite()
        content = self.training.predictor().content()
        state: dict[str, Any] = {
            "recipe": asdict(self.training.recipe),
            "fingerprint": self.fingerprint,
            "split": self.split,
        }
        state["loop"] = course.state_dict()
        files = [(content | {"training": state}, folder.last)]
        if course.history:  # before the first epoch's end there are no best weights
            self._write_history()
            files.append((content, folder.model))
        # A last.ckpt that says "finished" must have its model beside it, and a model must have a last.ckpt to resume.
        for saved, path in reversed(files) if folder.last.exists() else files:
            checkpoint.write(saved, path)
        self._saved_at = time.monotonic()

    def _write_history(self) -> None:
        self._report(self.folder.metrics, lambda: self.folder.write_history(self.course.history))

    def _complete_reports(self) -> None:
        """Write whatever a finished run's metrics.csv and results.png still lack."""
        folder, history = self.folder, self.course.history
        if folder.epochs_written() < len(history):
            self._write_history()
        if not folder.picture.exists():
            self._report(
                folder.picture, lambda: figures.results(folder.picture, history, *self.training.illustration())
            )

    def _report(self, path: Path, write: Callable[[], None]) -> None:
        """A file that can be made again from last.ckpt is no reason to stop. Windows locks one that Excel has open."""
        try:
            write()
        except OSError as error:
            if path not in self._unwritten:
                warnings.warn(
                    f"{path} is not up to date, as it cannot be written ({error.__cause__ or error}). If another "
                    "program has it open, close it. It is written at the next save, or by --resume after the run",
                    stacklevel=2,
                )
            self._unwritten.add(path)


def _format_1_trained_alike(training: Training) -> bool:
    """Format 1 did not record its split. It kept copies together only in tables, and smoothed rare classes too."""
    recipe, by = training.recipe, training.split.by
    asked = recipe.split_by and (by == "groups" or recipe.members == 1)
    alike = by == "rows" or (by == "copies" and recipe.is_table) or asked
    return bool(alike) and training.calibrated == bool(training.smoothing)


def _split_fingerprint(split: Split) -> str:
    digest = hashlib.sha256()
    for fold in split.validation:
        digest.update(f"{len(fold)}:".encode() + fold.numpy().tobytes())
    return digest.hexdigest()


def _fingerprint(examples: Examples, as_text: bool = False) -> str:
    """Long labels are hashed by their numbers, except `as_text`, as format 1 did."""
    digest, x, y = hashlib.sha256(), examples.x, np.asarray(examples.y)
    if y.dtype == object:
        y = y.astype(str) if as_text else np.unique(y, return_inverse=True)[1]
    digest.update(f"{str(x.dtype).removeprefix('torch.')}{tuple(x.shape)}".encode())
    for part in [x] if hasattr(x, "numpy") else blocks(x):
        digest.update(np.asarray(part).ravel("K").view(np.uint8).data)
    digest.update(f"{y.dtype}{y.shape}".encode())
    digest.update(y.ravel("K").view(np.uint8).data)
    return digest.hexdigest()
