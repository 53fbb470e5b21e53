"""The rules of PointNet's own layers. B counts clouds, N points and C channels."""

from typing import Any

import torch
from torch import Tensor, nn

from mlp_torch.augment import Augment
from mlp_torch.backprop.rule import StockRule
from mlp_torch.masked import MaskedMaxPool, ZeroPadding, padded_with, unless_empty


class ZeroPaddingRule(StockRule):
    """A real point passes unchanged, and so does its gradient. Padding becomes a constant, and has none."""

    forward_text = "r = x if real else 0"
    backward_text = "∂x = ∂r if real else 0"

    def forward(self, layer: ZeroPadding, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        return padded_with(0.0, x, mask), mask

    def backward(self, layer: ZeroPadding, mask: Tensor | None, grad_r: Tensor) -> Tensor:
        return padded_with(0.0, grad_r, mask)


class MaxPoolRule(StockRule):
    """A channel's max is a copy of one point's value, so that point gets the whole gradient and the others none.

    At a tie, the first point wins.
    """

    forward_text = "m = max of x over the points"
    backward_text = "∂x = ∂m at the winner, else 0"

    def forward(self, layer: MaskedMaxPool, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        top, winners = padded_with(-torch.inf, x, mask).max(1)  # both (B, C)
        return unless_empty(top, mask), (winners, mask, list(x.shape))

    def backward(self, layer: MaskedMaxPool, saved: Any, grad_m: Tensor) -> Tensor:
        winners, mask, shape = saved
        return grad_m.new_zeros(shape).scatter_(1, winners[:, None], unless_empty(grad_m, mask)[:, None])


class AugmentRule(StockRule):
    """Once drawn, the turn R and the noise are constants: this is a Linear layer with weight Rᵀ for each cloud."""

    forward_text = "t = x·R + noise"
    backward_text = "∂x = ∂t·Rᵀ"

    def forward(self, layer: Augment, x: Tensor) -> tuple[Tensor, Any]:
        if not layer.training:
            return x, None
        turn, noise = layer.draw(x)
        return x @ turn + noise, turn

    def backward(self, layer: Augment, turn: Tensor | None, grad_t: Tensor) -> Tensor:
        return grad_t if turn is None else grad_t @ turn.mT

    def text(self, layer: Augment) -> tuple[str, str]:
        return super().text(layer) if layer.training else ("t = x", "∂x = ∂t")


POINT_RULES: dict[type[nn.Module], StockRule] = {
    ZeroPadding: ZeroPaddingRule(),
    MaskedMaxPool: MaxPoolRule(),
    Augment: AugmentRule(),
}
