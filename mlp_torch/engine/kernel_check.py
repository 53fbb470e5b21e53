"""Checks the compiled kernels against the hand-derived formulas, before they are trusted with any training.

One step is taken on random weights. Each layer's results are then computed again in float64, from the inputs that the
kernels themselves gave that layer. Rounding therefore never adds up from layer to layer, and each number can be held
to the most that rounding could have changed it, however deep the network is.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mlp_torch.backprop.layers import bias_gradient, input_gradient, weight_gradient
from mlp_torch.engine.job import Job
from mlp_torch.engine.optimizers import flat_update, rate_table
from mlp_torch.engine.stack import Dense, Stack
from mlp_torch.engine.step import Chunk
from mlp_torch.runtime import reseed

if TYPE_CHECKING:
    from mlp_torch.engine.kernels.launch import FusedStep

TF32_ERROR = 2**-9  # of one product, whose two factors each keep 10 bits after the point
SUM_ERROR = 2**-23  # that one more term can add to a sum in float32
FORMULA_ERROR = 2e-5  # of a formula in float32, with the GPU's fast exp, square root and division
UNDERFLOW = 1e-30

Comparison = tuple[str, Tensor, Tensor, Tensor]  # what it is, the kernels' value, the right value, the error allowed


def first_mistake(job: Job, stack: Stack, step_type: Callable[..., "FusedStep"]) -> str | None:
    """What the kernels get wrong, if anything. This overwrites the members' weights, so rewind them afterwards."""
    reseed(job.device, "kernel check")
    stack = replace(stack, x=torch.randn_like(stack.x[: job.batches[0][1]]))
    check = _Check(job, stack, step_type(job, stack, dropping=False))
    wrong = {
        what: ~((found - expected).abs() <= allowed + UNDERFLOW).all()
        for what, found, expected, allowed in check.comparisons()
    }
    return next((what for what, bad in zip(wrong, torch.stack([*wrong.values()]).tolist(), strict=True) if bad), None)


class _Check:
    def __init__(self, job: Job, stack: Stack, step: "FusedStep") -> None:
        self.job, self.stack, self.step, self.members = job, stack, step, job.members
        self.start, self.chunk = torch.zeros_like(job.members.values), Chunk(job, 1, batch := len(stack.x))
        for layer in stack.layers:  # well scaled, so that no activation saturates and hides a mistake
            for name in filter(None, (layer.weight, layer.bias)):
                job.members.view(self.start, name).normal_(0, layer.inputs**-0.5)
        rates = rate_table(replace(job.settings, lr=1.0, schedule="constant"), 0, 1, 1, job.device)
        self.chunk.fill(torch.randint(batch, (job.settings.members, batch), device=job.device), rates)
        self.loss, self.run = step.bind_with_loss(self.chunk)

    def comparisons(self) -> Iterator[Comparison]:
        settings, layers, step = self.job.settings, self.stack.layers, self.step
        self._from_start(torch.zeros_like(self.members.moments), self.run)
        # The kernels never store the weights' gradient, but after one step the optimizer's first moment reveals it.
        decay = 0 * self.start if settings.optimizer == "adamw" else settings.decay * self.start
        grads = self.members.moments[0] / (1 - settings.momentum if settings.optimizer == "adamw" else 1) - decay
        x = self.stack.x[self.chunk.rows[0]].double()
        for n, layer in enumerate(layers):
            a, slope, grad_z = (part.double() for part in step.results(n))
            z, z_error = self._linear(layer, x)
            if n + 1 < len(layers):
                weight = self.members.view(self.start, layers[n + 1].weight).double()
                grad_a, error = input_gradient(weight, step.results(n + 1)[2].double(), self._product)
                yield f"layer {n + 1}'s slope", slope, *_within(layer.slope, z, z_error)
                yield f"layer {n + 1}'s gradient", grad_z, grad_a * slope, error * slope.abs()
            else:
                a = self.loss.scores[0].double()
                yield "the loss's gradient", grad_z, *self._loss_gradient(a, *_within(layer.slope, z, z_error))
            yield f"layer {n + 1}'s output", a, *_within(layer.value, z, z_error)
            expected = {layer.weight: weight_gradient(x, grad_z, self._product)}
            if layer.bias:
                expected[layer.bias] = bias_gradient(grad_z), bias_gradient(grad_z.abs()) * self._sum_error(z.shape[1])
            for name, (grad, error) in expected.items():
                error = error + FORMULA_ERROR * self.members.view(decay, name).abs()
                yield f"the gradient of {name!r}", self.members.view(grads, name), grad, error
            x = a
        yield from self._updates(grads)

    def _updates(self, grads: Tensor) -> Iterator[Comparison]:
        """The same step again from random moments, beside torch's optimizer on the kernels' own gradients."""
        settings, moments = self.job.settings, torch.rand_like(self.members.moments).add_(0.5)
        found = self._from_start(moments, self.run)
        expected = self._from_start(moments, *flat_update(self.members, grads, self.chunk.rates[0], settings))
        kept = 3 if settings.optimizer == "adamw" else 2 if settings.momentum else 1  # the weights and the moments
        for name in self.members.places:
            ours, torchs = (self.members.view(state[:kept], name) for state in (found, expected))
            size = 1 + torchs.abs() + self.members.view(grads, name).abs()
            yield f"the optimizer's update of {name!r}", ours, torchs, FORMULA_ERROR * size

    def _from_start(self, moments: Tensor, *calls: Callable[[], object]) -> Tensor:
        """The weights and both moments after those calls: (3, members, P)."""
        self.members.values.copy_(self.start)
        self.members.moments.copy_(moments)
        for call in calls:
            call()
        return torch.cat([self.members.values[None], self.members.moments])

    def _linear(self, layer: Dense, x: Tensor) -> tuple[Tensor, Tensor]:
        z, error = self._product(x, self.members.view(self.start, layer.weight).double().mT)
        if layer.bias:
            z = z + self.members.view(self.start, layer.bias)[:, None]
        return z, error + FORMULA_ERROR * z.abs()

    def _loss_gradient(self, scores: Tensor, slope: Tensor, slope_error: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.loss.weights[0].double()
        grad_s = self.stack.formula.backward(scores, self.loss.targets[0].double())
        error = grad_s.abs() * slope_error + FORMULA_ERROR * (1 + grad_s.abs()) * slope.abs()
        return weights * grad_s * slope, weights.abs() * error

    def _product(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """a @ b, and the most that rounding can move each of its entries."""
        share = self._sum_error(a.shape[-1]) + (TF32_ERROR if self.step.precision == "tf32" else 0)
        return a @ b, share * (a.abs() @ b.abs())

    def _sum_error(self, terms: int) -> float:
        return FORMULA_ERROR + terms * SUM_ERROR


def _within(function: Callable[[Tensor], Tensor], z: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """function(z), and how far it may be off if z is off by `error`. Beside a kink, either side's slope passes."""
    value = function(z)
    spread = torch.maximum((function(z + error) - value).abs(), (function(z - error) - value).abs())
    return value, spread + FORMULA_ERROR * (1 + value.abs())
