"""Faster rules that training puts in the place of the plain ones. Tests hold each to the rules that it stands for.

`backpropagate`, checks and drawings never use them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlp_torch import products
from mlp_torch.activations import activation_of
from mlp_torch.backprop.layers import ActivationRule, LinearRule
from mlp_torch.backprop.points import MaxPoolRule
from mlp_torch.backprop.registry import Layer
from mlp_torch.backprop.rule import Rule, StockRule
from mlp_torch.backprop.sparse import LinearPoolRule


class SlopeRule(StockRule):
    """An activation that keeps its slope ∂a/∂z, after which its backward pass is one multiplication."""

    def forward(self, layer: nn.Module, z: Tensor) -> tuple[Tensor, Any]:
        activation, option = activation_of(layer)
        a, slope = z.clone(), torch.empty_like(z)
        activation.in_place(a, slope, *option)
        return a, slope

    def backward(self, layer: nn.Module, slope: Tensor, grad_a: Tensor) -> Tensor:
        return grad_a * slope


FASTER: dict[type, Rule] = {ActivationRule: SlopeRule(), LinearRule: LinearRule(products.linear, products.matmul)}
LINEAR_POOL = LinearPoolRule()


def shortened(layers: Sequence[Layer], further: Mapping[type, Rule] | None = None) -> list[Layer]:
    """The same pass by the fastest rules, and by `further` ones. A rule of the user's own always stays."""
    faster = {**FASTER, **further} if further else FASTER
    found: list[Layer] = []
    for layer in layers:
        found.append(Layer(layer.name, layer.module, faster.get(type(layer.rule), layer.rule), layer.extras))
        if type(layer.rule) is MaxPoolRule and [type(each.rule) for each in found[-3:-1]] == [LinearRule, SlopeRule]:
            together = nn.Sequential(*(each.module for each in found[-3:]))
            found[-3:] = [layer._replace(module=together, rule=LINEAR_POOL)]
    return found
