"""The block loop, for data that is on the device. It cuts epochs into chunks; only their step differs by engine."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlp_torch.engine.capture import CaptureError, captured
from mlp_torch.engine.choice import choose_step
from mlp_torch.engine.course import Course, Epoch
from mlp_torch.engine.job import Job
from mlp_torch.engine.scoring import rows_counted
from mlp_torch.engine.step import Chunk
from mlp_torch.runtime import isolated, reseed

CHUNK_STEPS = 64
CHUNK_SCORES = {"cpu": 2**17, "cuda": 2**22}  # a chunk holds all its steps' scores, so wide heads take fewer steps
CHUNK_FLOPS = {"cpu": 1e11, "cuda": 1e13}  # about a second's worth, as training can be saved only between chunks


class Stretch(NamedTuple):
    """A chunk at its place in an epoch."""

    chunk: Chunk
    run: Callable[[], None]
    row: int


class Loop(Course):
    """Trains a job, a block at a time. On a GPU a block waits for the device once, at its end."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        with torch.no_grad(), isolated(job.device):
            self.step, self.reason = choose_step(job)
            self.capturing = job.device.type == "cuda" and self.step.capturable
            self.engine, self.chunks = self.step.name, self._bind_chunks()
            self.members.rewind()  # trying the kernels and capturing a graph both take real steps

    def run(self, epochs: float) -> list[Epoch]:
        """Train for that many more epochs, or to the end of the chunk they end in. Returns what the history gains."""
        job, per_epoch, first = self.job, self.job.steps_per_epoch, self.taken
        if self.finished:
            return []
        steps = min(max(1, round(epochs * per_epoch)), job.epochs * per_epoch - first)
        with torch.no_grad(), isolated(job.device, self.step.one_thread):
            rates = self.rates(first, steps + CHUNK_STEPS, job.device)
            measured = self._take(steps, rates)
            ends = rates[per_epoch - 1 - first % per_epoch :: per_epoch, 0][: len(measured)]
            added = self.enter(measured, ends.tolist()) if measured else []
            if self.taken % per_epoch:
                self.require_finite()
            return added

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        while self.taken % self.job.steps_per_epoch not in self.chunks:  # another kind of device cuts other chunks
            self.taken -= 1

    def _bind_chunks(self) -> dict[int, Stretch]:
        """An epoch's chunks by their first step. There are at most three shapes, each bound, and captured, once."""
        job, kind = self.job, self.job.device.type
        bound, chunks, step, row = {}, {}, 0, 0
        for steps, batch in job.batches:
            rows = job.settings.members * batch
            room = min(CHUNK_SCORES[kind] // (rows * job.outputs), CHUNK_FLOPS[kind] // (rows * job.flops_per_row))
            most = min(CHUNK_STEPS, max(1, int(room)))
            for shape in ((min(most, steps - start), batch) for start in range(0, steps, most)):
                if shape not in bound:
                    run = self.step.bind(chunk := Chunk(job, *shape))
                    bound[shape] = (chunk, self._captured(run) if self.capturing else run)
                chunks[step] = Stretch(*bound[shape], row)
                step, row = step + shape[0], row + shape[0] * batch
        return chunks

    def _captured(self, run: Callable[[], None]) -> Callable[[], None]:
        """`run` as a CUDA graph or, if that fails and the engine was left to us, as it is."""
        try:
            return captured(run)
        except CaptureError as error:
            cause = f"its steps could not be captured in a CUDA graph ({error})"
            if self.job.settings.engine != "auto":
                raise ValueError(
                    f"the {self.step.name} engine cannot be used, because {cause}; engine auto trains without a graph"
                ) from error
            warnings.warn(f"the {self.step.name} engine trains more slowly than usual, because {cause}", stacklevel=6)
        self.capturing, self.reason = False, f"{self.reason}; without a CUDA graph, as capturing one failed"
        return run

    def _take(self, steps: int, rates: Tensor) -> list[Tensor]:
        """Train, and validate after each epoch, without reading a value. Returns those epochs' measures."""
        job, first, measured = self.job, self.taken, []
        while (done := self.taken - first) < steps:
            chunk, run, row = self.chunks[self.taken % job.steps_per_epoch]
            chunk.fill(self.order()[:, row : row + chunk.steps * chunk.batch], rates[done : done + chunk.steps])
            reseed(job.device, job.settings.seed, "step", self.taken)
            run()
            self.loss.add_(chunk.loss, alpha=rows_counted(job.loss, chunk.batch) / len(job.training))
            self.taken += chunk.steps
            if self.taken % job.steps_per_epoch == 0:
                measured.append(self.judge(self._validate()))
        return measured

    def _validate(self) -> Tensor | None:
        if self.job.device.type == "cpu":  # a dead unit's moments decay into denormal numbers, which are slow on a CPU
            torch.hardshrink(self.members.moments, 1e-30, out=self.members.moments)
        if not self.scorer:
            return None
        self.members.train(False)
        scores = torch.stack(list(map(self.scorer, self.members.networks, self.job.validation)))
        self.members.train(True)
        return scores
