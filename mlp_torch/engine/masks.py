"""Dropout masks for the manual engine, where drawing every one afresh would cost as much as the layer's products."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from mlp_torch.backprop.layers import DropoutRule

REUSE = 16


class Masks:
    """One layer's masks for a run of steps, as overlapping windows on one stretch of random values.

    Each mask is an independent draw for every unit and row, as dropout's should be. A value serves in up to REUSE
    steps, each time for another unit and another row, and the stretch is drawn again for the next run of steps.
    """

    def __init__(self, like: Tensor, steps: int, rate: float) -> None:
        size, width = like.numel(), like.shape[-1]
        shift = next(n for n in itertools.count(max(size // REUSE, width + 1)) if math.gcd(n, width) == 1)
        self.bits = like.new_empty(math.ceil((size + (steps - 1) * shift) / 4), dtype=torch.int64)
        self.values = like.new_empty(4 * len(self.bits))
        self.windows = [self.values[step * shift :][:size].view(like.shape) for step in range(steps)]
        self.dropped = min(round(rate * 2**16), 2**16 - 1)

    def draw(self) -> None:
        """From 16 random bits per value, drawn 64 at a time: several times cheaper than `bernoulli_`."""
        torch.ge(self.bits.random_(-(2**63), None).view(torch.int16), self.dropped - 2**15, out=self.values)
        self.values.mul_(2**16 / (2**16 - self.dropped))


class CheapDropoutRule(DropoutRule):
    """For the tape on a CPU, with a fresh mask of cheap bits in every step."""

    def forward(self, layer: nn.Dropout, x: Tensor) -> tuple[Tensor, Any]:
        if not (layer.training and 0 < layer.p < 1 and x.is_cpu):
            return super().forward(layer, x)
        (masks := Masks(x, 1, layer.p)).draw()
        return x * masks.windows[0], masks.windows[0]
