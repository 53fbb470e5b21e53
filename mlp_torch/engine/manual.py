"""The manual engine: the rules on flat buffers, with no autograd and one optimizer call per step."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mlp_torch.backprop import tape
from mlp_torch.backprop.layers import DropoutRule, bias_gradient, input_gradient, weight_gradient
from mlp_torch.backprop.registry import Layer, layers_of
from mlp_torch.backprop.shortcuts import shortened
from mlp_torch.engine.job import Job
from mlp_torch.engine.masks import CheapDropoutRule, Masks
from mlp_torch.engine.optimizers import flat_update
from mlp_torch.engine.stack import ChunkLoss, Stack
from mlp_torch.engine.step import Chunk
from mlp_torch.products import Call, bind_product, bind_row_sum
from mlp_torch.softmax import short_rows

ONE_THREAD_FLOPS = 4e6  # below this, waking a second thread costs a step more than it saves
GATHERED_VALUES = 2**16


class StackStep:
    """For a `Stack`. Every operand is bound in advance, so a step is a flat list of calls that serve all members."""

    name = "manual"
    capturable = True

    def __init__(self, job: Job, stack: Stack) -> None:
        self.job, self.stack = job, stack
        self.grads = torch.zeros_like(job.members.values)
        rows = job.settings.members * max(batch for _, batch in job.batches)
        self.one_thread = job.device.type == "cpu" and stack.flops(rows) < ONE_THREAD_FLOPS

        def buffer(width: int) -> Tensor:
            return stack.x.new_empty(rows, width)

        self.inputs = [buffer(layer.inputs) for layer in stack.layers]
        self.slopes = [buffer(0 if layer.plain else layer.outputs) for layer in stack.layers]  # ∂a/∂z times the mask
        self.grad_zs = [buffer(layer.outputs) for layer in stack.layers]

    def bind(self, chunk: Chunk) -> Callable[[], None]:
        layers, members, head = self.stack.layers, self.job.members, len(self.stack.layers) - 1
        shape = (self.job.settings.members, chunk.batch)
        inputs, slopes, grad_zs = (
            [buffer[: math.prod(shape)].unflatten(0, shape) for buffer in buffers]
            for buffers in (self.inputs, self.slopes, self.grad_zs)
        )
        loss = ChunkLoss(self.job, self.stack, chunk, by_class=short_rows(grad_zs[head]))
        grad_zs[head] = torch.empty_like(loss.scores[0])
        masks = {n: Masks(grad_zs[n], chunk.steps, layer.dropout) for n, layer in enumerate(layers) if layer.dropout}
        # Small batches are gathered many at a time. The products are bound once for each place that a batch can be in.
        together = max(1, min(chunk.steps, GATHERED_VALUES // inputs[0].numel()))
        gathered = inputs[0].new_empty(together, *inputs[0].shape) if together > 1 else inputs[0][None]
        hidden = [self._forward(n, inputs[n], inputs[n + 1], slopes[n]) for n in range(1, head)]
        later = [c for n in range(head, 0, -1) for c in self._backward(n, inputs[n], grad_zs, slopes)]
        backward = [[*later, *self._backward(0, x, grad_zs, slopes)] for x in gathered]
        calls: list[Call] = [loss.before, *(each.draw for each in masks.values())]
        for step, (scores, targets, weights) in enumerate(zip(loss.scores, loss.targets, loss.weights, strict=True)):
            if (place := step % together) == 0:
                rows = chunk.rows[step : step + together]
                calls.append(
                    partial(torch.index_select, self.stack.x, 0, rows.view(-1), out=gathered[: len(rows)].flatten(0, 2))
                )
            values = [gathered[place], *inputs[1:], scores]
            for n in range(head + 1):
                calls += hidden[n - 1] if 0 < n < head else self._forward(n, values[n], values[n + 1], slopes[n])
                if n in masks:
                    calls += [partial(each.mul_, masks[n].windows[step]) for each in (values[n + 1], slopes[n])]
            calls.append(partial(self._loss_gradient, scores, targets, weights, grad_zs[head]))
            calls += [] if layers[head].plain else [partial(grad_zs[head].mul_, slopes[head])]
            calls += [*backward[place], *flat_update(members, self.grads, chunk.rates[step], self.job.settings)]
        return partial(_call_each, [*calls, loss.after])

    def _forward(self, n: int, x: Tensor, a: Tensor, slope: Tensor) -> list[Call]:
        layer, members = self.stack.layers[n], self.job.members
        bias = members.view(members.values, layer.bias) if layer.bias else None
        calls = bind_product(x, members.view(members.values, layer.weight).mT, a, bias)
        return calls if layer.plain else [*calls, partial(layer.activation.in_place, a, slope, *layer.option)]

    def _loss_gradient(self, scores: Tensor, targets: Tensor, weights: Tensor, out: Tensor) -> None:
        torch.mul(self.stack.formula.backward(scores, targets), weights, out=out)

    def _backward(self, n: int, x: Tensor, grad_zs: list[Tensor], slopes: list[Tensor]) -> list[Call]:
        """From layer n's ∂L/∂z: its parameters' gradients, and the ∂L/∂z of the layer before it."""
        layer, members, grad_z = self.stack.layers[n], self.job.members, grad_zs[n]
        calls = weight_gradient(x, grad_z, partial(bind_product, out=members.view(self.grads, layer.weight)))
        if layer.bias:
            calls += bias_gradient(grad_z, partial(bind_row_sum, out=members.view(self.grads, layer.bias)))
        if n:  # nothing needs the gradient of the data
            slope = None if self.stack.layers[n - 1].plain else slopes[n - 1]
            product = partial(bind_product, out=grad_zs[n - 1], times=slope)
            calls += input_gradient(members.view(members.values, layer.weight), grad_z, product)
        return calls


class TapeStep:
    """For any other model that the rules cover: the tape's own loop, for one member after another."""

    name = "manual"
    one_thread = False

    def __init__(self, job: Job, loss: Layer) -> None:
        self.job, self.loss = job, loss
        members = job.members
        self.grads = torch.zeros_like(members.values)
        self.layers = [shortened(layers_of(n), {DropoutRule: CheapDropoutRule()}) for n in members.networks]
        self.places = [
            {parameter: members.view(grads, name) for name, parameter in members.parameters(member).items()}
            for member, grads in enumerate(self.grads)
        ]
        self.capturable = all(layer.rule.capturable for layer in (*self.layers[0], loss))

    def bind(self, chunk: Chunk) -> Callable[[], None]:
        calls: list[Call] = [chunk.loss.zero_]
        for rows, rates in zip(chunk.rows, chunk.rates, strict=True):
            calls += [partial(self._gradient, m, rows[m], chunk.loss[m]) for m in range(len(rows))]
            calls += flat_update(self.job.members, self.grads, rates, self.job.settings)
        return partial(_call_each, calls)

    def _gradient(self, member: int, rows: Tensor, total: Tensor) -> None:
        nodes, grads = tape.run(self.layers[member], self.loss, *self.job.training.take(rows), to_input=False)
        for parameter, grad in grads.items():
            self.places[member][parameter].copy_(grad)
        total.add_(nodes[-1].output)


@torch.inference_mode()
def _call_each(calls: list[Call]) -> None:
    with np.errstate(all="ignore"):  # the loop itself reports an overflow
        for call in calls:
            call()
