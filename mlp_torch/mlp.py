"""The multilayer perceptron, and how many parameters it has."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from mlp_torch.activations import ACTIVATIONS
from mlp_torch.checks import number, one_of, whole
from mlp_torch.masked import MaskedSequential
from mlp_torch.memory import require_memory

MOST_LAYERS, MOST_WIDTH = 10_000, 2**29


class Sliceable(nn.Sequential):
    """A Sequential with a constructor of its own. A slice of it is a plain container of the same layers."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            container = MaskedSequential if isinstance(self, MaskedSequential) else nn.Sequential
            return container(OrderedDict(list(self._modules.items())[index]))  # type: ignore[arg-type]
        return super().__getitem__(index)


class MLP(Sliceable):
    """Stock Linear layers with an activation between them: (..., sizes[0]) -> (..., sizes[-1]) scores.

    Args:
        sizes: The width of the input, of each hidden layer and of the output. Two sizes give a single-layer perceptron.
        activation: A name in `activations.ACTIVATIONS`.
        dropout: The share of each hidden layer's activations that is dropped in training.
        norm: "batch" or "layer" normalises each hidden layer before its activation. Batch norm takes (B, I) inputs.
        bias: Whether the Linear layers have one. Batch norm would subtract it, so the Linear before it never does.

    >>> MLP([3, 4, 2])
    MLP(
      (0): Linear(in_features=3, out_features=4, bias=True)
      (1): ReLU()
      (2): Linear(in_features=4, out_features=2, bias=True)
    )
    """

    NORMS: ClassVar[dict[str, type[nn.Module]]] = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}

    def __init__(
        self,
        sizes: Iterable[int],
        activation: str = "relu",
        dropout: float = 0.0,
        norm: str | None = None,
        bias: bool = True,
    ) -> None:
        sizes = _checked_sizes(sizes)
        activation = one_of("activation", activation, ACTIVATIONS)
        dropout = number("dropout", dropout, below=1)
        norm = None if norm is None else one_of("norm", norm, self.NORMS)
        total = count_parameters(sizes).total
        require_memory(4 * total, f"{total:,} parameters", "use narrower layers", torch.get_default_device())
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(sizes[:-1]):
            layers.append(nn.Linear(inputs, outputs, bias=bias and norm != "batch"))
            if norm:
                layers.append(self.NORMS[norm](outputs))
            layers.append(ACTIVATIONS[activation].module())
            if dropout:
                layers.append(nn.Dropout(dropout))
        super().__init__(*layers, nn.Linear(sizes[-2], sizes[-1], bias=bias))
        self.arguments: dict[str, Any] = {
            "sizes": sizes,
            "activation": activation,
            "dropout": dropout,
            "norm": norm,
            "bias": bool(bias),
        }


class ParameterCount(NamedTuple):
    weights: int
    biases: int

    @property
    def total(self) -> int:
        return self.weights + self.biases


def count_parameters(network: Iterable[int] | nn.Module) -> ParameterCount:
    """Count the weights and biases of a module, or of an MLP with these sizes. A tied parameter counts once.

    A layer from I inputs to O outputs has I·O weights and O biases:

    >>> count = count_parameters([3, 4, 2])
    >>> count.weights, count.biases, count.total
    (20, 6, 26)
    """
    if isinstance(network, nn.Module):
        biases = sum(p.numel() for name, p in network.named_parameters() if "bias" in name.rpartition(".")[2])
        return ParameterCount(sum(p.numel() for p in network.parameters()) - biases, biases)
    sizes = _checked_sizes(network)
    return ParameterCount(sum(inputs * outputs for inputs, outputs in pairwise(sizes)), sum(sizes[1:]))


def _checked_sizes(sizes: Iterable[int]) -> list[int]:
    widths = list(sizes) if isinstance(sizes, Iterable) else []
    if len(widths) < 2:
        raise ValueError(f"sizes must list the input, hidden and output widths, such as [784, 256, 10], got {sizes!r}")
    if len(widths) > MOST_LAYERS + 1:
        raise ValueError(f"an MLP may have at most {MOST_LAYERS:,} layers, got {len(widths) - 1:,}; use fewer")
    if (widest := max(whole("each size", width) for width in widths)) > MOST_WIDTH:
        raise ValueError(f"out of memory: a layer of {widest:,} units cannot be held; use narrower layers")
    return list(map(int, widths))
