"""The block loop as a LightningModule: one block is one batch, one optimizer step and one Trainer epoch."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from mlp_torch.engine.loop import Loop
from mlp_torch.engine.optimizers import stock_optimizer
from mlp_torch.lightning.driver import CourseModule

BLOCK_SECONDS = 0.25  # long enough that Lightning's few milliseconds per Trainer epoch do not show
MOST_BLOCK_EPOCHS = 1000


class BlockModule(CourseModule):
    """Without `block_epochs`, blocks are sized by time: from one chunk of steps up to many epochs."""

    course: Loop

    def __init__(self, loop: Loop, block_epochs: int | None, users: Sequence[Callback]) -> None:
        super().__init__(loop, users)
        self.automatic_optimization = False
        self.timed, self.block_epochs = block_epochs is None, float(block_epochs or 0)

    def train_dataloader(self) -> range:
        return range(1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The loop has its own. This one updates nothing, but checkpoints and callbacks go by its count of steps.
        return stock_optimizer([nn.Parameter(torch.zeros(()))], self.course.job.settings)

    def training_step(self, batch: Any, batch_idx: int = 0) -> None:  # type: ignore[override]
        optimizer: Any = self.optimizers()
        self.require_our_rate()
        optimizer.step(closure=self._run_block)
        steps = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
        steps.ready = steps.completed = self.course.taken  # so that `global_step` counts the real steps
        if self.course.finished:
            self.stop()

    def _run_block(self) -> None:
        loop, start, first = self.course, time.perf_counter(), self.course.taken
        self.report(loop.run(self.block_epochs))
        self.set_rate(loop.history[-1]["lr"] if loop.history else self.rate)
        if self.timed:
            fitting = (loop.taken - first) / loop.job.steps_per_epoch * BLOCK_SECONDS / (time.perf_counter() - start)
            self.block_epochs = fitting if fitting < 1 else min(round(fitting), MOST_BLOCK_EPOCHS)
