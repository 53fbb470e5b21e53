"""The hand-derived backward pass as one operation in autograd's graph."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlp_torch.backprop import tape
from mlp_torch.backprop.registry import Layer, Rules, layers_of
from mlp_torch.backprop.shortcuts import shortened
from mlp_torch.runtime import arguments


class ManualBackward(nn.Module):
    """Wraps a model so that autograd works around it and the rules work inside it.

    It shares the model's parameters and has the same `state_dict` keys. There are no second derivatives.

    >>> from mlp_torch import MLP
    >>> model = MLP([3, 4, 2])
    >>> ManualBackward(model)(torch.randn(5, 3)).sum().backward()
    >>> model[2].bias.grad
    tensor([5., 5.])
    """

    wrapped: nn.Module

    def __init__(self, model: nn.Module, rules: Rules | None = None) -> None:
        super().__init__()
        layers_of(model, rules)  # refuse an uncovered model now rather than at the first batch
        # Taking over the model's own tables, instead of holding it as a child, keeps every name as it was.
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({table: vars(model)[table] for table in shared}, wrapped=model, training=model.training)
        self.rules = rules

    def train(self, mode: bool = True) -> Self:
        self.wrapped.train(mode)
        return super().train(mode)

    def forward(self, *inputs: Tensor | None, **named: Tensor | None) -> Tensor:
        if not torch.is_grad_enabled():
            return self.wrapped(*inputs, **named)
        if named:
            inputs = inspect.signature(self.wrapped.forward).bind(*inputs, **named).args
        x, *extras = arguments(inputs)
        return through_rules(layers_of(self.wrapped, self.rules), x, extras)


def through_rules(layers: Sequence[Layer], x: Tensor, extras: Sequence[Tensor]) -> Tensor:
    """The layers' output, attached to autograd's graph by their rules."""
    if any(extra.requires_grad for extra in extras):
        raise ValueError("the rules give a gradient for the first input only; detach the others")
    if not layers:
        return x
    with torch.no_grad():  # the pass comes first, as it finds the parameters that it uses
        nodes = tape.forward(shortened(layers), (x, *extras))
    parameters = dict.fromkeys(parameter for node in nodes for parameter in node.parameters.values())
    return _Rules.apply(nodes, x, *parameters)


def loss_through_rules(layers: Sequence[Layer], loss: Layer, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
    """A training step's loss. Both passes are taken at once, which leaves autograd only the gradients to hand out.

    Not so in half precision, where a loss's scale must enter the backward pass at its start, against underflow.
    """
    half = inputs[0].dtype == torch.float16 or torch.is_autocast_enabled(y.device.type)
    if half or any(tensor.requires_grad for tensor in inputs):
        return through_rules([loss], through_rules(layers, inputs[0], inputs[1:]), [y])
    with torch.no_grad():
        nodes, grads = tape.run(shortened(layers), loss, inputs, y, to_input=False)
    return _Known.apply((nodes[-1].output, *grads.values()), *grads)


class _Known(torch.autograd.Function):
    """A number whose gradient by each parameter is known already."""

    @staticmethod
    def forward(ctx: Any, known: tuple[Tensor, ...], *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*known[1:])
        ctx.parameters = parameters
        return known[0].clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads = torch._foreach_mul(ctx.saved_tensors, grad_loss.detach())
        return None, *_first_derivatives(grads, (grad_loss, *ctx.parameters))


class _Rules(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nodes: list[tape.Node], x: Tensor, *parameters: Tensor) -> Tensor:
        # Tensors go through save_for_backward, so autograd frees them and notices if one is changed in place.
        tensors = [x]
        ctx.nodes = [(n.name, n.module, n.rule, _stowed(n.saved, tensors), n.parameters) for n in nodes]
        ctx.save_for_backward(*tensors)
        ctx.parameters, kind = parameters, x.device.type
        ctx.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        output = nodes[-1].output
        return output.clone() if output._is_view() or output is x else output  # the caller may change it in place

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tensors, (kind, _, enabled) = ctx.saved_tensors, ctx.autocast
        nodes = [  # without their real inputs and outputs, as the rules read only what they saved
            tape.Node(name, module, rule, (), grad_output, restore(tensors), owned)
            for name, module, rule, restore, owned in ctx.nodes
        ]
        casting = torch.autocast(*ctx.autocast) if enabled or torch.is_autocast_enabled(kind) else nullcontext()
        with torch.no_grad(), casting:
            total = tape.backward(nodes, grad_output, to_input=ctx.needs_input_grad[1])
        grads = [nodes[0].grad_input, *map(total.get, ctx.parameters)]
        return None, *_first_derivatives(grads, (grad_output, tensors[0], *ctx.parameters))


def _stowed(saved: Any, tensors: list[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
    """Move the tensors in what a rule saved to the end of `tensors`. Returns what puts it together again from them."""
    if isinstance(saved, Tensor):
        tensors.append(saved)
        return itemgetter(len(tensors) - 1)
    if type(saved) is dict:
        keys, values = list(saved), _stowed(tuple(saved.values()), tensors)
        return lambda found: dict(zip(keys, values(found), strict=True))
    if type(saved) in (tuple, list) or hasattr(saved, "_make"):
        parts, make = [_stowed(part, tensors) for part in saved], getattr(type(saved), "_make", type(saved))
        return lambda found: make([part(found) for part in parts])
    return lambda found: saved


def _first_derivatives(grads: Sequence[Tensor | None], sources: Sequence[Tensor]) -> Sequence[Tensor | None]:
    if not torch.is_grad_enabled():  # as it is with create_graph=True
        return grads
    return [None if grad is None else _NoSecondDerivative.apply(grad, *sources) for grad in grads]


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to all it depends on, so that differentiating it raises instead of counting as zero."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("ManualBackward has no double backward: for second derivatives, call the unwrapped model")
