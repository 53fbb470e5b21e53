"""Finds the Linear layer that alone takes a model's input, and the one that gives its output.

The forward pass is watched as it runs, so the model may be any module.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mlp_torch.runtime import isolated

RESHAPING = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "float", "double", "to"}
ABOUT_SHAPE = {"__get__", "__len__", "size", "dim", "numel"}


class Edge(NamedTuple):
    """A Linear layer whose parameters train, and are used nowhere else. Tensors are given by their names."""

    weight: str
    bias: str | None
    running_mean: str | None  # of a batch norm that comes straight after it, and stands in for a bias


class Call(NamedTuple):
    function: Callable[..., Any]
    tensors: list[Tensor]
    result: Any

    @property
    def reshapes(self) -> bool:
        return self.function.__name__ in RESHAPING and self.result.is_floating_point()


class Watching(TorchFunctionMode):
    """Notes every torch function that is called, except those that only ask for a shape."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        unchanged = func.__name__ in RESHAPING and result is tensors[0]
        if not unchanged and (func.__name__ not in ABOUT_SHAPE or isinstance(result, Tensor)):
            self.calls.append(Call(func, tensors, result))
        return result


def edges_of(network: nn.Module, x: tuple[Tensor, ...]) -> tuple[list[Edge | None], Edge | None]:
    """For each of the network's arguments, the Linear that is its only use, if one is. And likewise for its output."""
    network, x = copy.deepcopy(network), tuple(value.clone() for value in x)
    with torch.no_grad(), isolated(x[0].device), Watching() as watched:
        output = network(*x)
    names = {tensor: name for name, tensor in (*network.named_parameters(), *network.named_buffers())}

    def uses(tensor: Tensor) -> list[Call]:
        return [call for call in watched.calls if any(tensor is each for each in call.tensors)]

    def edge(call: Call | None) -> Edge | None:
        if call is None or call.function is not functional.linear:
            return None
        if not all(p in names and p.requires_grad and len(uses(p)) == 1 for p in call.tensors[1:]):
            return None
        (weight, *bias), after = call.tensors[1:], uses(call.result)
        normed = len(after) == 1 and after[0].function is functional.batch_norm and call.result.ndim == 2
        mean = (
            next((names[t] for t in after[0].tensors if "running_mean" in names.get(t, "")), None) if normed else None
        )
        return Edge(names[weight], names[bias[0]] if bias else None, mean)

    def only_use(tensor: Tensor) -> Call | None:
        if len(found := uses(tensor)) != 1 or found[0].tensors[0] is not tensor:
            return None
        return only_use(found[0].result) if found[0].reshapes else found[0]

    def source(tensor: Tensor) -> Call | None:
        call = next((call for call in reversed(watched.calls) if call.result is tensor), None)
        return source(call.tensors[0]) if call and call.reshapes and len(uses(call.tensors[0])) == 1 else call

    return [edge(only_use(value)) for value in x], None if uses(output) else edge(source(output))
