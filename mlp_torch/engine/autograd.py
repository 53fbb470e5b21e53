"""The reference engine: `loss.backward()` and a stock optimizer. It trains any module, one member after another."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from mlp_torch.engine.job import Job
from mlp_torch.engine.optimizers import member_optimizer, set_step
from mlp_torch.engine.step import Chunk


class AutogradStep:
    name = "autograd"
    capturable = False
    one_thread = False

    def __init__(self, job: Job) -> None:
        self.job = job
        self.optimizers = [
            member_optimizer(job.members, [member], job.settings) for member in range(job.settings.members)
        ]

    def bind(self, chunk: Chunk) -> Callable[[], None]:
        return partial(self._run, chunk)

    @torch.enable_grad()
    def _run(self, chunk: Chunk) -> None:
        job, rates = self.job, chunk.rates.tolist()
        chunk.loss.zero_()
        for member, (network, optimizer) in enumerate(zip(job.members.networks, self.optimizers, strict=True)):
            (group,) = optimizer.param_groups
            set_step(optimizer, rates[0][1] - 1)
            for rows, (group["lr"], *_) in zip(chunk.rows[:, member], rates, strict=True):
                x, y = job.training.take(rows)
                loss = job.loss_of(network)(network(*x), y)
                loss.backward()
                if job.settings.clip:
                    nn.utils.clip_grad_norm_(group["params"], job.settings.clip)
                optimizer.step()
                optimizer.zero_grad()
                chunk.loss[member] += loss.detach()
