"""The copies of the user's model, loss and data that a check works on."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlp_torch.augment import Augment
from mlp_torch.backprop.registry import Rules
from mlp_torch.data.tensors import as_tensor, require_finite, require_finite_inputs
from mlp_torch.explain.calls import chain_of
from mlp_torch.explain.subjects import WholeSubject
from mlp_torch.runtime import arguments


@dataclass(frozen=True)
class Case:
    """What the user passed. It is only ever read."""

    model: nn.Module
    loss: nn.Module
    x: Any
    y: Any
    rules: Rules | None
    seed: int

    @property
    def device(self) -> torch.device:
        tensors = (*self.model.parameters(), *arguments(self.x))
        return next((tensor.device for tensor in tensors if isinstance(tensor, Tensor)), torch.device("cpu"))

    @property
    def drops(self) -> bool:
        return any(layer.training and getattr(layer, "p", 1) for layer in _dropouts(self.model))

    def copy(self, dtype: torch.dtype, dropout: bool = True) -> tuple[nn.Module, WholeSubject]:
        """The model in that precision, and its whole pass on the data."""
        model, loss = copy.deepcopy(self.model).to(dtype), copy.deepcopy(self.loss).to(self.device, dtype)
        for layer in () if dropout else _dropouts(model):
            layer.eval()
        # Whole numbers, as written on paper, are real numbers wherever nothing else can be meant.
        first = next(layer for layer in model.modules() if not list(layer.children()))
        inputs = arguments(self.x)
        real = len(inputs) == 1 and isinstance(model, nn.Sequential | nn.Linear) and isinstance(first, nn.Linear)
        x = require_finite_inputs("x", tuple(self._tensor("x", value, dtype, real) for value in inputs))
        y = self._tensor("y", self.y, dtype, type(loss) in (nn.MSELoss, nn.BCEWithLogitsLoss))
        require_finite("y", torch.atleast_1d(y))
        parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        return model, WholeSubject(chain_of(model, loss, x, y, self.rules, self.seed), parameters)

    def _tensor(self, name: str, value: Any, dtype: torch.dtype, real: bool) -> Tensor:
        value = value if isinstance(value, Tensor | list | tuple) else np.asarray(value)
        single = getattr(value, "ndim", 1) == 0  # the target of one example on its own
        tensor = as_tensor(name, value[None] if single else value)
        dtype = dtype if real or tensor.is_floating_point() else tensor.dtype
        return (tensor[0] if single else tensor).to(self.device, dtype, copy=True)


@contextmanager
def default_float64() -> Iterator[None]:
    """So that constants which a module or a rule creates are in float64 too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _dropouts(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, nn.modules.dropout._DropoutNd | Augment)]
