"""Where a training stands: its place, its history and its best weights. Whoever takes the steps builds on this.

Order, rate and dropout are functions of the seed and the step, so stopping and going on never changes a result.
"""

import copy
import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlp_torch.checks import conforms
from mlp_torch.engine.best import BestEpoch
from mlp_torch.engine.job import Job
from mlp_torch.engine.members import ModelWithLoss
from mlp_torch.engine.optimizers import rate_table
from mlp_torch.engine.scoring import Scorer
from mlp_torch.ensemble import Ensemble
from mlp_torch.runtime import reseed

Epoch = dict[str, float]


class DivergedError(FloatingPointError):
    """The loss or the weights stopped being finite."""

    @classmethod
    def advising(cls, what: str, lr: float) -> Self:
        return cls(
            f"training diverged: {what}. Try a lower learning rate ({lr / 10:g} instead of {lr:g}), "
            "gradient clipping, or inputs and targets scaled to about ±1"
        )


class Course:
    engine: str
    reason: str  # why it is that one

    def __init__(self, job: Job) -> None:
        self.job, self.members = job, job.members
        self.best = BestEpoch(job.members, job.settings.patience)
        self.scorer = Scorer(job.loss) if job.validation else None
        self.history: list[Epoch] = []
        self.finished = False
        self.taken = 0  # steps
        self.loss = torch.zeros_like(self.best.score)  # each member's share so far of this epoch's mean
        self._left_out: set[int] = set()
        self._shuffled: tuple[int, Tensor] | None = None

    @property
    def epoch(self) -> int:
        """The one that the next step belongs to, from 1."""
        return self.taken // self.job.steps_per_epoch + 1

    def order(self) -> Tensor:
        """Each member's own shuffle of the training rows for this epoch: (members, rows). Call it inside `isolated`."""
        if self._shuffled is None or self._shuffled[0] != self.epoch:
            index = self.job.training.index
            reseed(index.device, self.job.settings.seed, "epoch", self.epoch)
            if index.is_cuda and len(index) > 1:  # one sort for all, as launches are what costs here
                order = index.gather(1, torch.rand(index.shape, dtype=torch.float64, device=index.device).argsort(1))
            else:
                order = torch.stack(
                    [rows.index_select(0, torch.randperm(len(rows), device=index.device)) for rows in index]
                )
            self._shuffled = (self.epoch, order)
        return self._shuffled[1]

    def rates(self, first: int, count: int, device: torch.device) -> Tensor:
        return rate_table(self.job.settings, first, count, self.job.epochs * self.job.steps_per_epoch, device)

    def judge(self, scores: Tensor | None) -> Tensor:
        """Close the epoch that has just ended, given its (members, measures) on the validation rows, if any.

        Returns its measures' means over the members still training, or NaN if there is none. No value is read.
        """
        counted = self.best.record(self.epoch - 1, self.loss, None if scores is None else scores[:, 0])
        measures = self.loss[:, None] if scores is None else torch.cat([self.loss[:, None], scores], 1)
        means = torch.where(counted[:, None], measures, torch.nan).nanmean(0)
        self.loss.zero_()
        return means

    def enter(self, measured: list[Tensor], rates: list[float]) -> list[Epoch]:
        """Add what `judge` gave for the latest epochs to the history, each with its last rate, and return that part."""
        names, start = ["train_loss", *(self.scorer.names if self.scorer else [])], len(self.history)
        factors = dict.fromkeys(("train_loss", "val_loss", "val_score"), self.job.loss_factor)
        for epoch, (measures, rate) in enumerate(zip(torch.stack(measured).tolist(), rates, strict=True), start + 1):
            if math.isnan(measures[0]):  # every member has stopped
                break
            place = {"epoch": epoch, "step": epoch * self.job.steps_per_epoch, "lr": rate}
            self.history.append(
                place | {name: m * factors.get(name, 1) for name, m in zip(names, measures, strict=True)}
            )
        self.finished = not self._retire() or len(self.history) == self.job.epochs
        return self.history[start:]

    def require_finite(self) -> None:
        """Between the ends of epochs, where `enter` would find it."""
        broken = ~(self.members.values.sum(1) + self.members.moments.sum((0, 2)) + self.loss).isfinite()
        if broken.any():
            self.best.diverged.masked_fill_(broken & self.best.active, self.epoch)
            self.best.active &= ~broken
            self.loss.masked_fill_(broken, 0)
            self.finished = not self._retire()

    @property
    def survivors(self) -> list[int]:
        """The members that have not diverged. If all have, those that had a good epoch before."""
        sound = (self.best.diverged == 0).nonzero()[:, 0].tolist()
        return sound or self.best.epoch.nonzero()[:, 0].tolist()

    def keep_latest(self) -> None:
        """Take the present weights as the best."""
        self.members.keep(sound := self.best.diverged == 0)
        self.best.epoch.masked_fill_(sound, len(self.history))

    def trained(self, into: nn.Module) -> nn.Module:
        """The best weights so far: in `into` itself, or with several members in a new Ensemble of copies of it."""
        job, several = self.job, self.job.settings.members > 1
        whole = into if job.trained is job.model else ModelWithLoss(into, job.loss_of(job.trained))
        models = [
            job.model_of(self.members.export(member, copy.deepcopy(whole) if several else whole))
            for member in (self.survivors if several else [0])
        ]
        for model in models if job.rescaling else ():
            job.rescaling.to_raw(model)  # type: ignore[union-attr]
        return Ensemble(models, job.link).eval() if several else models[0]

    def _retire(self) -> bool:
        """Deal with the members that have stopped or diverged, and return whether any is still training."""
        active, diverged = self.best.active.tolist(), self.best.diverged.tolist()
        for member in (member for member, going in enumerate(active) if not going):
            self.members.rewind(member)  # no one watches it any more, so do not leave it free to overflow
        if all(diverged):
            what = f"in epoch {max(diverged)} the loss or the weights stopped being finite"
            raise DivergedError.advising(what, self.job.settings.lr)
        for member in {member for member, epoch in enumerate(diverged) if epoch} - self._left_out:
            self._left_out.add(member)
            warnings.warn(
                f"member {member + 1} diverged in epoch {diverged[member]}, and is left out of the ensemble; "
                "a lower learning rate would keep it",
                stacklevel=2,
            )
        return any(active)

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs, as tensors and plain values."""
        tensors = [tensor.to("cpu", copy=True) for tensor in (*self.members.tensors(), *self.best.tensors())]
        state = {"tensors": tensors, "history": list(self.history), "finished": self.finished}
        if steps := self.taken % self.job.steps_per_epoch:
            state["epoch"] = {"steps": steps, "loss": self.loss.to("cpu", copy=True)}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tensor, saved in zip((*self.members.tensors(), *self.best.tensors()), state["tensors"], strict=True):
            tensor.copy_(saved.view(tensor.shape))
        self.history, self.finished = list(state["history"]), state["finished"]
        numbered = [epoch["epoch"] for epoch in self.history] == list(range(1, len(self.history) + 1))
        if not (numbered and conforms(self.history, list[dict[str, float | int]]) and type(self.finished) is bool):
            raise ValueError("the history is not a run's")
        self.taken = len(self.history) * self.job.steps_per_epoch
        if "epoch" in state:
            self.taken += state["epoch"]["steps"]
            self.loss.copy_(state["epoch"]["loss"])
