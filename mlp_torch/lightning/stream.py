"""The ordinary road: `MLPModule` under a Trainer, a batch at a time from a DataLoader.

It is for several devices, where Lightning's DDP averages the gradients, for data that does not fit on one, and for
callbacks that must see every step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.engine.choice import choose_gradients
from mlp_torch.engine.course import Course
from mlp_torch.engine.job import Job
from mlp_torch.engine.optimizers import member_optimizer, set_step
from mlp_torch.engine.rows import Batch, Rows
from mlp_torch.engine.scoring import rows_counted
from mlp_torch.lightning.driver import CourseModule
from mlp_torch.memory import CPU
from mlp_torch.runtime import arguments, reseed

AGREE_STEPS = 8  # how often the processes ask each other whether to stop


class Stream(Course):
    """A course whose steps a `StreamModule` takes."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.engine, self.reason = choose_gradients(job)


class Parts(list[Any]):
    """To a callback, a batch is the first member's [x, y]. Each member's rows and share of the loss come with it."""

    def __init__(self, rows: int, batches: list[Batch], shares: list[float]) -> None:
        (x, y), *self.others = batches
        super().__init__([x[0] if len(x) == 1 else x, y])
        self.rows, self.shares = rows, shares  # on all processes together; and this process's

    def batches(self) -> list[Batch]:
        return [(arguments(self[0]), self[1]), *self.others]


class StreamModule(CourseModule):
    """A Trainer epoch is what is left of the course's. Every process has the same order, and its part of each batch."""

    def __init__(self, course: Course, users: Sequence[Callback]) -> None:
        super().__init__(course, users)
        self._shapes_checked = True  # by the job
        self.gradients, self.manual_loss = course.engine, course.engine == "manual"
        self.stopping = False  # this process's wish

    def stop(self) -> None:
        self.stopping = True

    def setup(self, stage: str) -> None:
        """Only the first process has read last.ckpt."""
        if self.trainer.world_size > 1:
            state = self.trainer.strategy.broadcast(self.course.state_dict() if self.global_rank == 0 else None)
            if self.global_rank:
                self.course.load_state_dict(state or {})
        self.trainer.should_stop = self.course.finished

    def configure_optimizers(self) -> torch.optim.Optimizer:
        course = self.course
        optimizer = member_optimizer(course.members, range(len(course.members.networks)), course.job.settings, True)
        set_step(optimizer, course.taken)
        return optimizer

    def train_dataloader(self) -> DataLoader[Any]:
        job = self.course.job
        sizes = [size for steps, size in job.batches for _ in range(steps)]
        batches = list(self.course.order().split(sizes, 1)[self.course.taken % job.steps_per_epoch :])
        self._rates = iter(self.course.rates(self.course.taken, len(batches), CPU)[:, 0].tolist())
        self._next_rate()
        return DataLoader(batches, batch_size=None, collate_fn=self._parts)  # type: ignore[arg-type]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # which `Rows.take` has delivered

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        reseed(self.course.job.device, self.course.job.settings.seed, "step", self.course.taken, self.global_rank)
        if self.course.job.settings.schedule != "constant":
            self.require_our_rate()
        if self.translating:
            self.take_edits()

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        course, rows = self.course, batch.rows
        first, *others = batch.batches()
        each = zip(course.members.networks, [self._in_units(first, to_raw=False), *others], batch.shares, strict=True)
        losses = torch.stack([share * self.loss_of(net, course.job.loss_of(net), *part) for net, part, share in each])
        self.trainer.callback_metrics["train_loss"] = losses.detach().mean() * course.job.loss_factor
        mean = self.trainer.strategy.reduce(losses.detach().clone(), reduce_op="sum")
        course.loss.add_(mean, alpha=rows_counted(self.loss, rows) / len(course.job.training))
        return losses.sum() * self.trainer.world_size  # which DDP divides by again

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        if most := self.course.job.settings.clip:
            for network in self.course.members.networks:
                nn.utils.clip_grad_norm_(network.parameters(), most)

    def optimizer_step(self, *arguments: Any, **named: Any) -> None:
        super().optimizer_step(*arguments, **named)
        if self.translating:
            self.show_weights()

    def after_step(self, *_: Any) -> None:
        """Bring the course up to date. This runs after the user's callbacks have seen the step, and before our own."""
        course = self.course
        course.taken += 1
        if self.translating:
            self.take_edits()
        if ended := course.taken % course.job.steps_per_epoch == 0:
            with torch.no_grad():
                course.members.reattach()
                rate = self.trainer.optimizers[0].param_groups[0]["lr"]
                self.report(course.enter([course.judge(self._validate())], [rate]))
        else:
            self._next_rate()
        if ended or course.taken % AGREE_STEPS == 0:
            course.require_finite()
            stop = self.trainer.strategy.reduce_boolean_decision(self.stopping or self.trainer.should_stop, all=False)
            self.trainer.should_stop = stop or course.finished

    def _next_rate(self) -> None:
        """A constant rate is left alone, so that a callback may change it."""
        if self.course.job.settings.schedule != "constant":
            self.set_rate(next(self._rates, self.rate))

    def _mine(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self.trainer.world_size)[self.global_rank]

    def _parts(self, batch: Tensor) -> Parts:
        """For each member, this process's rows of a global batch with their share of its loss."""
        data, batches, shares = self.course.job.training, [], []
        for rows in batch:
            mine = self._mine(rows)
            shares.append(1.0 if len(mine) == len(rows) else self._divisor(mine) / (self._divisor(rows) or 1))
            batches.append(data.take(mine if len(mine) else rows[:1]))  # with no row, it still takes the step
        return Parts(batch.shape[1], [self._in_units(batches[0], to_raw=True), *batches[1:]], shares)

    def _in_units(self, batch: Batch, to_raw: bool) -> Batch:
        """Callbacks see the batch in the user's units, like the model."""
        rescaling = self.course.job.rescaling
        return rescaling.batch(batch, to_raw) if rescaling and self.translating else batch

    def _divisor(self, rows: Tensor) -> float:
        """What the loss of these rows is a mean over: their number, or their class weights."""
        job = self.course.job
        weight = getattr(self.loss, "weight", None) if type(self.loss) in LOSS_RULES else None
        return len(rows) if weight is None else float(weight.cpu()[job.training.y[rows]].sum())

    def _validate(self) -> Tensor | None:
        """Each process scores its own part of the rows, and the sums are added up, so every row counts once."""
        course, strategy = self.course, self.trainer.strategy
        if not course.scorer:
            return None
        if self.trainer.world_size > 1 and (buffers := list(self.model.buffers())):  # the first's are the ones saved
            for buffer, first in zip(buffers, strategy.broadcast([each.cpu() for each in buffers]), strict=True):
                buffer.copy_(first)
        course.members.train(False)
        scores = [self._score(*each) for each in zip(course.members.networks, course.job.validation, strict=True)]
        course.members.train(True)
        return torch.stack(scores)

    def _score(self, network: nn.Module, rows: Rows) -> Tensor:
        scorer: Any = self.course.scorer
        mine = self._mine(rows.index)
        sums = scorer.sums(network, rows.only(mine if len(mine) else rows.index[:1]))
        added = [self.trainer.strategy.reduce(each * bool(len(mine)), reduce_op="sum") for each in sums]
        return scorer.measures(added, len(rows))


class ValidatingModule(StreamModule):
    """Also runs Lightning's own validation loop, on the first member's rows, for the callbacks that hook into it."""

    def val_dataloader(self) -> DataLoader[Any]:
        rows = self.course.job.validation[0]
        batches = list(rows.index.split(self.course.job.settings.batch_size))
        return DataLoader(batches, batch_size=None, collate_fn=self._validation_batch)  # type: ignore[arg-type]

    def validation_step(self, batch: Any, batch_idx: int = 0) -> Tensor:  # type: ignore[override]
        ((x, y),) = batch.batches()
        return self.loss(self.networks()[0](*x), y)

    def _validation_batch(self, rows: Tensor) -> Parts:
        return Parts(len(rows), [self._in_units(self.course.job.validation[0].take(rows), to_raw=True)], [1.0])
