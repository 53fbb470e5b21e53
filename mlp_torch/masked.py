"""Layers for clouds of unequal size, padded to (B, N, C), with a mask (B, N) that is True on the real points."""

import torch
from torch import Tensor, nn


class Masked(nn.Module):
    """A module that is called as `module(x, mask)`. Without a mask every point is real."""


class MaskedSequential(Masked, nn.Sequential):
    """A Sequential that hands the mask to those of its layers that take one."""

    def forward(self, points: Tensor, mask: Tensor | None = None) -> Tensor:
        for layer in self:
            points = layer(points, mask) if isinstance(layer, Masked) else layer(points)
        return points


class ZeroPadding(Masked):
    """Sets the padding to 0. Masking only at the pool would leave 0 · NaN in the weights' gradients."""

    def forward(self, points: Tensor, mask: Tensor | None = None) -> Tensor:
        return padded_with(0.0, points, mask)


class MaskedMaxPool(Masked):
    """Each channel's largest value among a cloud's real points: (B, N, C) -> (B, C).

    Of equal points the first wins. A cloud without a real point gives 0.

    >>> points = torch.tensor([[[1.0, 5.0], [3.0, 2.0], [torch.nan, 9.0]]])
    >>> MaskedMaxPool()(points, torch.tensor([[True, True, False]]))
    tensor([[3., 5.]])
    """

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return unless_empty(padded_with(-torch.inf, x, mask).max(1).values, mask)


class MaskedBatchNorm(Masked, nn.BatchNorm1d):
    """Batch norm over all real points of all clouds: (B, N, C) -> (B, N, C). The padding must be finite."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None or not uses_batch(self):
            return nn.BatchNorm1d.forward(self, x.flatten(0, 1)).view(x.shape)
        real = real_points(x, mask).to(torch.promote_types(x.dtype, torch.float32))
        count = real.sum().clamp(min=1)
        mean = (x * real).sum((0, 1)) / count
        centred = (x - mean) * real
        variance = centred.square().sum((0, 1)) / count
        track(self, mean, variance, count)
        unit = centred * (variance + self.eps).rsqrt()
        scaled = unit if self.weight is None else unit * self.weight
        return (scaled if self.bias is None else scaled + self.bias).to(x.dtype)


def uses_batch(layer: nn.BatchNorm1d) -> bool:
    """Whether it normalises with the batch's own statistics, and not with the running ones."""
    return layer.training or layer.running_mean is None


@torch.no_grad()
def track(layer: nn.BatchNorm1d, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    """Move the running statistics towards those of a batch of `count` values, as torch's layer does."""
    means, variances, batches = layer.running_mean, layer.running_var, layer.num_batches_tracked
    if not (layer.training and layer.track_running_stats) or means is None or variances is None or batches is None:
        return
    batches.add_(1)
    share = 1 / batches.to(means.dtype) if layer.momentum is None else layer.momentum
    means.add_(share * (mean.flatten() - means))
    variances.add_(share * (variance.flatten() * count / (count - 1).clamp(min=1) - variances))  # unbiased


def real_points(x: Tensor, mask: Tensor) -> Tensor:
    """The mask as booleans that broadcast over x's channels: (B, N, 1)."""
    if mask.shape != x.shape[:2]:
        raise ValueError(
            f"mask must have one entry per point, of shape {tuple(x.shape[:2])}, got {tuple(mask.shape)}; "
            "it is True on real points and False on padding"
        )
    return mask.bool()[..., None]


def padded_with(value: float, x: Tensor, mask: Tensor | None) -> Tensor:
    if x.ndim != 3 or x.shape[1] == 0:
        hint = "for one cloud, pass points[None]" if x.ndim == 2 else "give each cloud at least one point"
        raise ValueError(f"points must have the shape (clouds, points, channels), got {tuple(x.shape)}; {hint}")
    return x if mask is None else torch.where(real_points(x, mask), x, value)


def unless_empty(pooled: Tensor, mask: Tensor | None) -> Tensor:
    """(B, C), with 0 for the clouds that have no real point."""
    return pooled if mask is None else torch.where(mask.bool().any(1, keepdim=True), pooled, 0.0)
