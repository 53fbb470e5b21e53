"""The manual engine: the rules on flat buffers, with no autograd and one optimizer call per step."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mlp_torch.backprop import tape
from mlp_torch.backprop.layers import bias_gradient, input_gradient, weight_gradient
from mlp_torch.backprop.registry import Layer, layers_of
from mlp_torch.backprop.shortcuts import shortened
from mlp_torch.engine.job import Job
from mlp_torch.engine.optimizers import flat_update
from mlp_torch.engine.stack import ChunkLoss, Stack
from mlp_torch.engine.step import Chunk
from mlp_torch.products import Call, bind_product

ONE_THREAD_FLOPS = 4e6  # below this, waking a second thread costs a step more than it saves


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
        loss = ChunkLoss(self.job, self.stack, chunk)
        members = self.job.settings.members
        inputs, slopes, grad_zs = (
            [buffer[: members * chunk.batch].unflatten(0, (members, chunk.batch)) for buffer in buffers]
            for buffers in (self.inputs, self.slopes, self.grad_zs)
        )
        head = len(inputs) - 1
        hidden = [c for n in range(head) for c in self._forward(n, inputs[n], inputs[n + 1], slopes[n], grad_zs[n])]
        backward, gathered = self._backward(inputs, slopes, grad_zs), inputs[0].flatten(0, 1)
        calls: list[Call] = [loss.before]
        for rows, rates, scores, targets, weights in zip(
            chunk.rows, chunk.rates, loss.scores, loss.targets, loss.weights, strict=True
        ):
            calls += [partial(torch.index_select, self.stack.x, 0, rows.view(-1), out=gathered), *hidden]
            calls += self._forward(head, inputs[head], scores, slopes[head], grad_zs[head])
            calls += [partial(self._loss_gradient, scores, targets, weights, grad_zs[head]), *backward]
            calls += flat_update(self.job.members, self.grads, rates, self.job.settings)
        return partial(_call_each, [*calls, loss.after])

    def _forward(self, n: int, x: Tensor, a: Tensor, slope: Tensor, spare: Tensor) -> list[Call]:
        layer, members = self.stack.layers[n], self.job.members
        bias = members.view(members.values, layer.bias) if layer.bias else None
        calls = bind_product(x, members.view(members.values, layer.weight).mT, a, bias)
        if not layer.plain:
            calls.append(partial(layer.activation.in_place, a, slope, *layer.option))
        if layer.dropout:
            calls.append(partial(_drop, a, slope, spare, layer.dropout))
        return calls

    def _loss_gradient(self, scores: Tensor, targets: Tensor, weights: Tensor, out: Tensor) -> None:
        torch.mul(self.stack.formula.backward(scores, targets), weights, out=out)

    def _backward(self, inputs: list[Tensor], slopes: list[Tensor], grad_zs: list[Tensor]) -> list[Call]:
        members, calls = self.job.members, list[Call]()
        for n, layer in reversed(list(enumerate(self.stack.layers))):
            grad = grad_zs[n]
            if not layer.plain:
                calls.append(partial(grad.mul_, slopes[n]))  # ∂L/∂a becomes ∂L/∂z
            calls += weight_gradient(inputs[n], grad, partial(bind_product, out=members.view(self.grads, layer.weight)))
            if layer.bias:
                calls.append(partial(bias_gradient, grad, members.view(self.grads, layer.bias)))
            if n:  # nothing needs the gradient of the data
                weight = members.view(members.values, layer.weight)
                calls += input_gradient(weight, grad, partial(bind_product, out=grad_zs[n - 1]))
        return calls


class TapeStep:
    """For any other model that the rules cover: the tape's own loop, for one member after another."""

    name = "manual"
    one_thread = False

    def __init__(self, job: Job, loss: Layer) -> None:
        self.job, self.loss = job, loss
        members = job.members
        self.grads = torch.zeros_like(members.values)
        self.layers = [shortened(layers_of(network)) for network in members.networks]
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
    for call in calls:
        call()


def _drop(a: Tensor, slope: Tensor, mask: Tensor, rate: float) -> None:
    """Dropout from 16 random bits per activation, drawn 64 at a time: several times cheaper than `bernoulli_`."""
    dropped = min(round(rate * 2**16), 2**16 - 1)
    bits = torch.empty(math.ceil(a.numel() / 4), dtype=torch.int64, device=a.device).random_(-(2**63), None)
    torch.ge(bits.view(torch.int16)[: a.numel()].view(a.shape), dropped - 2**15, out=mask)
    mask.mul_(2**16 / (2**16 - dropped))
    a.mul_(mask)
    slope.mul_(mask)
