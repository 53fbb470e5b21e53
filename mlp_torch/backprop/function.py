"""The hand-derived backward pass as one operation in autograd's graph."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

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
        return through_rules(layers_of(self.wrapped, self.rules), arguments(inputs), list(self.parameters()))


def through_rules(layers: Sequence[Layer], inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor:
    """The layers' output, attached to autograd's graph by their rules."""
    if any(extra.requires_grad for extra in inputs[1:]):
        raise ValueError("the rules give a gradient for the first input only; detach the others")
    return _Rules.apply(shortened(layers), inputs[1:], inputs[0], *parameters) if layers else inputs[0]


class _Rules(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Sequence[Layer], extras: Sequence[Tensor], x: Tensor, *parameters: Tensor) -> Tensor:
        nodes = tape.forward(layers, (x, *extras))
        # Tensors go through save_for_backward, so autograd frees them and notices if one is changed in place.
        leaves, ctx.structure = tree_flatten([node.saved for node in nodes])
        ctx.save_for_backward(x, *(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.layers, ctx.parameters = layers, parameters
        ctx.owners = [node.parameters for node in nodes]
        kind = x.device.type
        ctx.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        output = nodes[-1].output
        return output.clone() if output._is_view() or output is x else output  # the caller may change it in place

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, *tensors = ctx.saved_tensors
        leaves = [other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)]
        nodes = [  # without their real inputs and outputs, as the rules read only what they saved
            tape.Node(layer.name, layer.module, layer.rule, (), grad_output, saved, owned)
            for layer, saved, owned in zip(ctx.layers, tree_unflatten(leaves, ctx.structure), ctx.owners, strict=True)
        ]
        with torch.no_grad(), torch.autocast(*ctx.autocast):
            total = tape.backward(nodes, grad_output, to_input=ctx.needs_input_grad[2])
        grads = [nodes[0].grad_input, *map(total.get, ctx.parameters)]
        if torch.is_grad_enabled():  # create_graph=True
            sources = (grad_output, x, *ctx.parameters)
            grads = [None if grad is None else _NoSecondDerivative.apply(grad, *sources) for grad in grads]
        return None, None, *grads


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to all it depends on, so that differentiating it raises instead of counting as zero."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("ManualBackward has no double backward: for second derivatives, call the unwrapped model")
