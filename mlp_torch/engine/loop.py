"""The block loop. It owns the row order, the rates, validation and the history; only the step differs by engine.

Order, rate and dropout are functions of the seed and the step, so neither block size nor resuming changes a result.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlp_torch.engine.best import BestEpoch
from mlp_torch.engine.choice import choose_step
from mlp_torch.engine.job import Job
from mlp_torch.engine.optimizers import rate_table
from mlp_torch.engine.scoring import Scorer, rows_counted
from mlp_torch.engine.step import Chunk
from mlp_torch.ensemble import Ensemble
from mlp_torch.runtime import captured, isolated, reseed

CHUNK_STEPS = 64
CHUNK_SCORES = {"cpu": 2**17, "cuda": 2**22}  # a chunk holds all its steps' scores, so wide heads take fewer steps

Epoch = dict[str, float]


class DivergedError(FloatingPointError):
    """The loss or the weights stopped being finite."""

    @classmethod
    def advising(cls, what: str, lr: float) -> Self:
        return cls(
            f"training diverged: {what}. Try a lower learning rate ({lr / 10:g} instead of {lr:g}), "
            "gradient clipping, or inputs and targets scaled to about ±1"
        )


class Loop:
    """Trains a job, some epochs at a time. On a GPU a block waits for the device once, at its end."""

    def __init__(self, job: Job) -> None:
        self.job, self.members = job, job.members
        self.best = BestEpoch(job.members, job.settings.patience)
        self.scorer = Scorer(job.loss) if job.validation else None
        self.history: list[Epoch] = []
        self.finished = False
        with torch.no_grad(), isolated(job.device):
            self.step, self.reason = choose_step(job)
            self.chunks = self._bind_chunks()
            self.members.rewind()  # trying the kernels and capturing a graph both take real steps

    def run(self, epochs: int) -> list[Epoch]:
        """Train for up to that many more epochs, and return what they add to the history."""
        job, done = self.job, len(self.history)
        epochs = 0 if self.finished else min(epochs, job.epochs - done)
        if not epochs:
            return []
        with torch.no_grad(), isolated(job.device, self.step.one_thread):
            steps = job.steps_per_epoch
            rates = rate_table(job.settings, done * steps, epochs * steps, job.epochs * steps, job.device)
            tables = rates.view(epochs, steps, -1)
            measured = torch.stack([self._epoch(done + 1 + n, table) for n, table in enumerate(tables)])
            return self._close_block(measured.tolist(), tables[:, -1, 0].tolist())

    def trained(self, into: nn.Module) -> nn.Module:
        """The best weights so far: in `into` itself, or with several members in a new Ensemble of copies of it."""
        if self.job.settings.members == 1:
            return self.members.export(0, into)
        copies = [self.members.export(member, copy.deepcopy(into)) for member in range(self.job.settings.members)]
        return Ensemble(copies, self.job.link).eval()

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs, as tensors and plain values."""
        tensors = [tensor.to("cpu", copy=True) for tensor in (*self.members.tensors(), *self.best.tensors())]
        return {"tensors": tensors, "history": list(self.history), "finished": self.finished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tensor, saved in zip((*self.members.tensors(), *self.best.tensors()), state["tensors"], strict=True):
            tensor.copy_(saved)
        self.history, self.finished = list(state["history"]), state["finished"]

    def _bind_chunks(self) -> list[tuple[Chunk, Callable[[], None]]]:
        """An epoch as a list of chunks. There are at most three shapes, and each is bound, and captured, once."""
        job = self.job
        shapes = []
        for steps, batch in job.batches:
            most = min(
                CHUNK_STEPS, max(1, CHUNK_SCORES[job.device.type] // (job.settings.members * batch * job.outputs))
            )
            shapes += [(min(most, steps - start), batch) for start in range(0, steps, most)]
        bound = {}
        for shape in dict.fromkeys(shapes):
            run = self.step.bind(chunk := Chunk(job, *shape))
            bound[shape] = (chunk, captured(run) if job.device.type == "cuda" and self.step.capturable else run)
        return [bound[shape] for shape in shapes]

    def _epoch(self, epoch: int, rates: Tensor) -> Tensor:
        """Train and validate. Returns the measures' means over the members still training, or NaN if there is none."""
        job = self.job
        reseed(job.device, job.settings.seed, "epoch", epoch)
        order, total, row, step = self._order(), torch.zeros_like(self.best.score), 0, 0
        for chunk, run in self.chunks:
            chunk.fill(
                order[:, row : (row := row + chunk.steps * chunk.batch)], rates[step : (step := step + chunk.steps)]
            )
            run()
            total.add_(chunk.loss, alpha=rows_counted(job.loss, chunk.batch) / len(job.training))
        if job.device.type == "cpu":  # a dead unit's moments decay into denormal numbers, which are slow on a CPU
            torch.hardshrink(self.members.moments, 1e-30, out=self.members.moments)
        measures = total[:, None]
        if self.scorer:
            self.members.train(False)
            measures = torch.cat(
                [measures, torch.stack(list(map(self.scorer, self.members.networks, job.validation)))], 1
            )
            self.members.train(True)
        counted = self.best.record(epoch, total, measures[:, 1] if self.scorer else None)
        return torch.where(counted[:, None], measures, torch.nan).nanmean(0)

    def _order(self) -> Tensor:
        """Each member's own shuffle of the training rows: (members, rows)."""
        index = self.job.training.index
        if index.is_cuda and len(index) > 1:  # one sort for all, as launches are what costs here
            return index.gather(1, torch.rand(index.shape, dtype=torch.float64, device=index.device).argsort(1))
        return torch.stack([rows.index_select(0, torch.randperm(len(rows), device=index.device)) for rows in index])

    def _close_block(self, measured: list[list[float]], rates: list[float]) -> list[Epoch]:
        names, start = ["train_loss", *(self.scorer.names if self.scorer else [])], len(self.history)
        diverged = min((epoch for epoch in self.best.diverged.tolist() if epoch), default=None)
        for epoch, (measures, rate) in enumerate(zip(measured, rates, strict=True), start + 1):
            if epoch == diverged or math.isnan(measures[0]):  # every member has stopped
                break
            place = {"epoch": epoch, "step": epoch * self.job.steps_per_epoch, "lr": rate}
            self.history.append(place | dict(zip(names, measures, strict=True)))
        active = self.best.active.tolist()
        for member in (member for member, going in enumerate(active) if not going):
            self.members.rewind(member)  # no one watches it any more, so do not leave it free to overflow
        if diverged:
            what = f"in epoch {diverged} the loss or the weights stopped being finite"
            raise DivergedError.advising(what, self.job.settings.lr)
        self.finished = len(self.history) == self.job.epochs or not any(active)
        return self.history[start:]
