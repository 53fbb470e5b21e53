"""Backpropagation: run the rules forward, then chain them in reverse. The loop knows no layer by name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlp_torch.backprop.registry import Layer, Rules, layers_of, refuse_gradient_hooks
from mlp_torch.backprop.rule import Rule
from mlp_torch.losses import trainable
from mlp_torch.runtime import arguments


@dataclass
class Node:
    """One layer's part in one pass."""

    name: str  # its place in the model, or "loss"
    module: nn.Module
    rule: Rule
    inputs: tuple[Tensor, ...] = field(repr=False)
    output: Tensor = field(repr=False)
    saved: Any = field(repr=False)
    parameters: dict[str, Tensor] = field(repr=False)  # the trainable ones, by name in the layer
    grad_output: Tensor | None = field(default=None, repr=False)
    grad_input: Tensor | None = field(default=None, repr=False)
    grads: dict[str, Tensor] = field(default_factory=dict, repr=False)  # this use's share of their gradients
    weights: dict[str, Tensor] = field(default_factory=dict, repr=False)  # on a Tape, copies of all its parameters


@dataclass
class Tape:
    """The record of one forward and backward pass."""

    loss: Tensor
    grads: dict[str, Tensor]  # of every trainable parameter, by its name in `named_parameters()`
    grad_input: Tensor | None
    nodes: list[Node]  # in forward order, the loss last

    @classmethod
    def of(cls, nodes: list[Node], total: dict[Tensor, Tensor], named: Iterable[tuple[str, Tensor]]) -> Self:
        for node in nodes:  # copies, so that the record stays true after an optimizer has moved the parameters
            node.weights = {name: p.detach().clone() for name, p in node.module.named_parameters()}
        return cls(nodes[-1].output, {name: total[p] for name, p in named if p in total}, nodes[0].grad_input, nodes)


def backpropagate(
    model: nn.Module, loss: nn.Module, x: Tensor | tuple[Tensor, ...], y: Tensor, rules: Rules | None = None
) -> Tape:
    """The loss and all its gradients, by the hand-derived rules. Autograd is not used and no `.grad` is written.

    `rules` maps layer types to rules that replace the registered ones for this call.

    >>> from mlp_torch import MLP, losses
    >>> tape = backpropagate(MLP([3, 4, 2]), losses.CrossEntropyLoss(), torch.randn(5, 3), torch.arange(5) % 2)
    >>> tape.grads["0.weight"].shape, [node.name for node in tape.nodes]
    (torch.Size([4, 3]), ['0', '1', '2', 'loss'])
    """
    inputs = arguments(x)
    for value in (*inputs, y):
        if not isinstance(value, Tensor):
            raise ValueError(f"x and y must be tensors, got {type(value).__name__}; convert with torch.as_tensor")
    refuse_gradient_hooks(model)
    layers, loss_layers = layers_of(model, rules), layers_of(trainable(loss), rules, "loss")
    nodes, by_parameter = run(layers, loss_layers[0], tuple(value.detach() for value in inputs), y.detach())
    return Tape.of(nodes, by_parameter, model.named_parameters())


@torch.no_grad()
def run(
    layers: Sequence[Layer], loss: Layer, inputs: tuple[Tensor, ...], y: Tensor, to_input: bool = True
) -> tuple[list[Node], dict[Tensor, Tensor]]:
    """One whole pass: its nodes, and the gradient of each trainable parameter."""
    nodes = forward(layers, inputs)
    nodes += forward([loss], (nodes[-1].output if nodes else inputs[0], y))
    return nodes, backward(nodes, torch.ones_like(nodes[-1].output), to_input)


def _trainable_parameters(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(remove_duplicate=False) if module._modules else module._parameters.items()
    return {name: p for name, p in named if p is not None and p.requires_grad}


def forward(layers: Sequence[Layer], inputs: tuple[Tensor, ...]) -> list[Node]:
    """A node for each layer."""
    nodes, x = [], inputs[0]
    for name, module, rule, extras in layers:
        given = (x, *inputs[1:]) if extras else (x,)
        x, saved = rule.forward(module, *given)
        nodes.append(Node(name, module, rule, given, x, saved, _trainable_parameters(module)))
    return nodes


def backward(nodes: Sequence[Node], grad: Tensor, to_input: bool = True) -> dict[Tensor, Tensor]:
    """The chain rule: each node turns ∂L/∂output into ∂L/∂input, which is ∂L/∂output for the node before it.

    Fills in the nodes' gradients and returns each trainable parameter's. One that is used twice gets the sum.
    """
    total: dict[Tensor, Tensor] = {}
    for node in reversed(nodes):
        node.grad_output = grad
        found = node.rule.parameter_gradients(node.module, node.saved, grad) if node.parameters else {}
        for name, parameter in node.parameters.items():
            share = node.grads[name] = _checked(node, name, found.get(name), parameter)
            total[parameter] = total[parameter] + share if parameter in total else share
        if to_input or node is not nodes[0]:
            grad = node.grad_input = node.rule.backward(node.module, node.saved, grad)
    return total


def _checked(node: Node, name: str, grad: Tensor | None, parameter: Tensor) -> Tensor:
    if grad is None or grad.shape != parameter.shape:
        raise ValueError(
            f"{type(node.rule).__name__}.parameter_gradients must give {name!r} of layer {node.name!r} a gradient of "
            f"shape {tuple(parameter.shape)}, got {None if grad is None else tuple(grad.shape)}"
        )
    return grad if grad.dtype == parameter.dtype else grad.to(parameter.dtype)
