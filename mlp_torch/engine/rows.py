"""Some rows of a data set. Training and validation can share one copy of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from mlp_torch.data.disk import Stored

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
