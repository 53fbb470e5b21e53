"""The ordinary road: `MLPModule` under a Trainer, a batch at a time from a DataLoader.

It is for several devices, where Lightning's DDP averages the gradients, and for data that does not fit on one.
"""

from typing import Any

import torch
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
from mlp_torch.runtime import reseed

AGREE_STEPS = 8  # how often the processes ask each other whether to stop


class Stream(Course):
    """A course whose steps a `StreamModule` takes."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.engine, self.reason = choose_gradients(job)


class StreamModule(CourseModule):
    """A Trainer epoch is what is left of the course's. Every process has the same order, and its part of each batch."""

    def __init__(self, course: Course) -> None:
        super().__init__(course)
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
        return DataLoader(batches, batch_size=None, collate_fn=self._parts)  # type: ignore[arg-type]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # which `Rows.take` has delivered

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        reseed(self.course.job.device, self.course.job.settings.seed, "step", self.course.taken, self.global_rank)
        self.trainer.optimizers[0].param_groups[0]["lr"] = next(self._rates)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        course, (rows, parts) = self.course, batch
        networks = zip(course.members.networks, parts, strict=True)
        losses = torch.stack([share * self.loss_of(network, *part) for network, (part, share) in networks])
        mean = self.trainer.strategy.reduce(losses.detach().clone(), reduce_op="sum")
        course.loss.add_(mean, alpha=rows_counted(self.loss, rows) / len(course.job.training))
        return losses.sum() * self.trainer.world_size  # which DDP divides by again

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        if most := self.course.job.settings.clip:
            for network in self.course.members.networks:
                nn.utils.clip_grad_norm_(network.parameters(), most)

    def optimizer_step(self, *arguments: Any, **named: Any) -> None:
        """The course is brought up to date here, so that callbacks find it so when the batch ends."""
        super().optimizer_step(*arguments, **named)
        course = self.course
        course.taken += 1
        if ended := course.taken % course.job.steps_per_epoch == 0:
            with torch.no_grad():
                rate = self.trainer.optimizers[0].param_groups[0]["lr"]
                self.report(course.enter([course.judge(self._validate())], [rate]))
        if ended or course.taken % AGREE_STEPS == 0:
            course.require_finite()
            stop = self.trainer.strategy.reduce_boolean_decision(self.stopping or self.trainer.should_stop, all=False)
            self.trainer.should_stop = stop or course.finished

    def _mine(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self.trainer.world_size)[self.global_rank]

    def _parts(self, batch: Tensor) -> tuple[int, list[tuple[Batch, float]]]:
        """A global batch's size, and for each member this process's rows of it with their share of its loss."""
        data, parts = self.course.job.training, []
        for rows in batch:
            mine = self._mine(rows)
            share = 1.0 if len(mine) == len(rows) else self._divisor(mine) / (self._divisor(rows) or 1)
            parts.append((data.take(mine if len(mine) else rows[:1]), share))  # with no row, it still takes the step
        return batch.shape[1], parts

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
