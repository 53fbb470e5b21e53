"""Some rows of a data set. Training and validation can share one copy of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from mlp_torch.data.disk import Stored, blocks, gathered
from mlp_torch.runtime import arguments

Batch = tuple[tuple[Tensor, ...], Tensor]  # the model's arguments, and the targets


@dataclass
class Rows:
    x: tuple[Stored, ...]
    y: Tensor
    index: Tensor
    deliver: Callable[[Batch], Batch] | None = None  # for data that is not on the device: gets a batch there, ready

    def __len__(self) -> int:
        return self.index.shape[-1]

    def only(self, index: Tensor) -> Self:
        return replace(self, index=index.to(self.index.device))

    def take(self, rows: Tensor) -> Batch:
        inputs = tuple(x.index_select(0, rows) if isinstance(x, Tensor) else x[rows] for x in self.x)
        batch = inputs, self.y.index_select(0, rows)
        return self.deliver(batch) if self.deliver else batch


@dataclass(frozen=True)
class Transfer:
    """Gets data to the device, in the model's dtype."""

    device: torch.device
    dtype: torch.dtype
    looks_up: bool  # whether the model has an embedding, whose input must stay whole numbers
    prepare: Callable[[Tensor], Any] | None  # scales a streamed batch once it is there

    def batch(self, batch: Batch) -> Batch:
        x, y = batch
        return self.inputs(arguments(self.prepare(x[0].to(self.device))) if self.prepare else x), y.to(self.device)

    def inputs(self, inputs: tuple[Stored, ...]) -> tuple[Tensor, ...]:
        """Whole numbers are features too, unless the model looks them up or they come later, like a mask."""
        return tuple(self.typed(x, self.device, place == 0 and not self.looks_up) for place, x in enumerate(inputs))

    def typed(self, value: Stored, device: torch.device, as_float: bool) -> Tensor:
        dtype = self.dtype if as_float or value.dtype.is_floating_point else value.dtype
        if isinstance(value, Tensor):
            return value.to(device, dtype).contiguous()
        return gathered(blocks(value), torch.empty(value.shape, dtype=dtype, device=device))
