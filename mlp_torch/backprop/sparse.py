"""One rule for a shared Linear layer, its activation and the max pool, which uses what autograd cannot know.

Each of a cloud's O channels is won by one point. So of the (B, N, O) activations, the largest tensor in a PointNet,
only (B, O) matter once the pool has chosen. The forward pass keeps those, and the backward pass has one row per channel
where autograd multiplies by a matrix that is nearly all zeros.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlp_torch.activations import activation_of
from mlp_torch.backprop.layers import bias_gradient, require_inputs
from mlp_torch.backprop.rule import StockRule
from mlp_torch.masked import padded_with, real_points, unless_empty
from mlp_torch.products import linear

VALUES_AT_ONCE = {"cpu": 2**20, "cuda": 2**23}  # of z; about what stays in the cache


class LinearPoolRule(StockRule):
    """For `Sequential(Linear, activation, MaskedMaxPool)`. A test holds it to those three layers' own rules."""

    def forward(self, layers: nn.Sequential, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        dense: Any = layers[0]
        require_inputs(dense, padded_with(0.0, x, None))
        activation, option = activation_of(layers[1])
        clouds, points, _ = x.shape
        padding = None if mask is None else torch.where(real_points(x, mask), 0.0, -torch.inf)
        rising = activation.rises(*option)  # then the largest z has the largest a, and the bias changes no order
        most = max(1, VALUES_AT_ONCE.get(x.device.type, 2**23) // dense.out_features)

        def best(some: slice, start: int) -> tuple[Tensor, Tensor, Tensor]:
            """Among some clouds' points from `start`: what each channel's winner is ranked by, its z, and its place."""
            z = linear(x[some, start : start + most], dense.weight, None if rising else dense.bias)
            rank = z if rising else activation.value(z, *option).clone()
            if padding is not None:
                rank.add_(padding[some, start : start + most].to(rank.dtype))
            top, place = _first_max(rank)
            return top, top if rising else z.gather(1, place[:, None])[:, 0], place + start

        found, step = [], max(1, most // points)
        for first in range(0, clouds, step):
            top, z, place = best(some := slice(first, first + step), 0)
            for start in range(most, points, most):  # one cloud alone is too large
                other = best(some, start)
                better = (other[0] > top) | other[0].isnan()
                top, z, place = (torch.where(better, *pair) for pair in zip(other, (top, z, place), strict=True))
            found.append((z, place))
        z, winners = (torch.cat(parts) for parts in zip(*found, strict=True))  # both (B, O)
        z = unless_empty(z + dense.bias.to(z.dtype) if rising and dense.bias is not None else z, mask)
        winners += points * torch.arange(clouds, device=x.device)[:, None]  # rows of x as (B·N, I)
        return unless_empty(activation.value(z, *option), mask), (x, dense.weight, z, winners, mask)

    def parameter_gradients(self, layers: nn.Sequential, saved: Any, grad_m: Tensor) -> dict[str, Tensor]:
        """weight[o] met only its winner in each cloud: ∂weight[o] = Σ_clouds grad_z[o] · x[winner of o]."""
        x, _, _, winners, _ = saved
        grad_z = _grad_z(layers, saved, grad_m)
        grad_weight = _weighted_sums(x.flatten(0, 1), winners.T, grad_z.T)
        return {"0.weight": grad_weight, "0.bias": bias_gradient(grad_z)}

    def backward(self, layers: nn.Sequential, saved: Any, grad_m: Tensor) -> Tensor:
        """A point collects Σ grad_z[o] · weight[o] over the channels o that it won.

        Sorting the channels by winner gives each point a run of its own to add up. Adding them in place would use
        atomics on a GPU, whose order, and so whose rounding, changes from run to run.
        """
        x, weight, _, winners, _ = saved
        rows, order = winners.flatten().sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(x.shape[0] * x.shape[1], device=x.device))
        shares = _grad_z(layers, saved, grad_m).flatten()[order]
        return _weighted_sums(weight, order % len(weight), shares, starts).view(x.shape).to(x.dtype)


def _grad_z(layers: nn.Sequential, saved: Any, grad_m: Tensor) -> Tensor:
    """∂L/∂z at the winners: (B, O)."""
    _, _, z, _, mask = saved
    activation, option = activation_of(layers[1])
    return activation.backward(z, unless_empty(grad_m, mask), *option)


def _weighted_sums(table: Tensor, rows: Tensor, weights: Tensor, starts: Tensor | None = None) -> Tensor:
    """Σ weights · table[rows], for each row of `rows` or each run from `starts`, without gathering the terms."""
    dtype = torch.promote_types(table.dtype, torch.float32)
    return functional.embedding_bag(
        rows, table.detach().to(dtype), starts, mode="sum", per_sample_weights=weights.to(dtype)
    )


def _first_max(values: Tensor) -> tuple[Tensor, Tensor]:
    """`values.max(1)`. A CPU finds a max with vector instructions but not its place, so the group is found first."""
    size = 2 ** (math.isqrt(points := values.shape[1]).bit_length() - 1)
    if not values.is_cpu or size < 4:
        return values.max(1)  # type: ignore[return-value]
    whole = points - points % size
    tops = values[:, :whole].unflatten(1, (-1, size)).amax(2)
    if whole < points:
        tops = torch.cat([tops, values[:, whole:].amax(1, keepdim=True)], 1)
    start = size * tops.max(1).indices
    members = (start[:, None] + torch.arange(size)[:, None]).clamp_(max=points - 1)
    top, within = values.gather(1, members).max(1)
    return top, start + within
