"""The block loop as a LightningModule: one block is one batch, one optimizer step and one Trainer epoch."""

import time
from typing import Any

import torch
from torch import nn

from mlp_torch.engine.loop import Loop
from mlp_torch.lightning.driver import CourseModule

BLOCK_SECONDS = 0.25  # long enough that Lightning's few milliseconds per Trainer epoch do not show
MOST_BLOCK_EPOCHS = 1000


class BlockModule(CourseModule):
    """Without `block_epochs`, blocks are sized by time: from one chunk of steps up to many epochs."""

    course: Loop

    def __init__(self, loop: Loop, block_epochs: int | None) -> None:
        super().__init__(loop)
        self.automatic_optimization = False
        self.timed, self.block_epochs = block_epochs is None, float(block_epochs or 0)

    def train_dataloader(self) -> range:
        return range(1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The loop has its own. This one updates nothing, but checkpoints and callbacks go by its count of steps.
        return torch.optim.SGD([nn.Parameter(torch.zeros(()))], self.course.job.settings.lr)

    def training_step(self, batch: Any, batch_idx: int = 0) -> None:  # type: ignore[override]
        optimizer: Any = self.optimizers()
        optimizer.step(closure=self._run_block)
        if self.course.finished:
            self.stop()

    def _run_block(self) -> None:
        loop, start, first = self.course, time.perf_counter(), self.course.taken
        self.report(loop.run(self.block_epochs))
        if self.timed:
            fitting = (loop.taken - first) / loop.job.steps_per_epoch * BLOCK_SECONDS / (time.perf_counter() - start)
            self.block_epochs = fitting if fitting < 1 else min(round(fitting), MOST_BLOCK_EPOCHS)
