"""A training that is saved in a folder as it goes, and can be resumed from there."""

import hashlib
import signal
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback

from mlp_torch import checkpoint
from mlp_torch.data.examples import Examples
from mlp_torch.engine.loop import DivergedError
from mlp_torch.explain import figures
from mlp_torch.lightning.folder import RunFolder, new_folder
from mlp_torch.lightning.trainer import run_loop
from mlp_torch.lightning.training import Training
from mlp_torch.recipe import Recipe

SAVE_SECONDS = 5.0


class Run(Training, Callback):
    """Constructing one checks everything that can be checked, and only then claims the folder."""

    def __init__(self, recipe: Recipe, out: Path | None = None, resume: bool = False) -> None:
        folder = RunFolder(out) if out else None
        resuming = resume and folder and (folder.config.exists() or folder.last.exists())
        if folder and not resuming:
            folder.require_unused()
        Training.__init__(self, recipe)
        recipe = self.recipe  # with the defaults that its data decided
        self.fingerprint = _fingerprint(self.examples)
        self.folder = folder or new_folder(recipe)
        if folder and not resuming:
            folder.claim(recipe)
        elif folder and (state := folder.saved_state(recipe, self.fingerprint)):
            self.loop.load_state_dict(state)
        self._saved_at = -SAVE_SECONDS

    def train(self, callbacks: Sequence[Callback] = ()) -> signal.Signals | None:
        """Train what is left, and save. Returns the signal that cut it short, if one did."""
        if self.loop.finished and self.folder.model.exists():
            return None
        try:
            interruption = run_loop(self.loop, callbacks=[self, *callbacks])
        except DivergedError as error:
            if not self.loop.history:
                self.folder.release()
                raise
            self.folder.write_history(self.loop.history)
            if self.loop.scorer:
                self.predictor().save(self.folder.model)
                raise DivergedError(f"{error}. The best epoch before that is in {self.folder.model}") from None
            raise
        if self.loop.history:
            self._save()
        if self.loop.finished:
            figures.results(self.folder.picture, self.loop.history, *self.illustration())
        return None if self.loop.finished else interruption

    def on_train_epoch_end(self, *_: Any) -> None:
        if time.monotonic() - self._saved_at >= SAVE_SECONDS and not self.loop.finished:
            self._save()

    def _save(self) -> None:
        content = self.predictor().content()
        training = {"recipe": asdict(self.recipe), "fingerprint": self.fingerprint, "loop": self.loop.state_dict()}
        # A last.ckpt that says "finished" must have its model beside it, and a model must have a last.ckpt to resume.
        files = [(content | {"training": training}, self.folder.last), (content, self.folder.model)]
        self.folder.write_history(self.loop.history)
        for saved, path in reversed(files) if self.folder.last.exists() else files:
            checkpoint.write(saved, path)
        self._saved_at = time.monotonic()


def _fingerprint(examples: Examples) -> str:
    digest = hashlib.sha256()
    for array in (examples.x.numpy(), np.asarray(examples.y)):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.ravel("K").view(np.uint8).data)
    return digest.hexdigest()
