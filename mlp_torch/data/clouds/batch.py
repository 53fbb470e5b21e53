"""Clouds as users hold them, turned into one padded tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlp_torch.data.tensors import as_tensor
from mlp_torch.masked import padded_with
from mlp_torch.memory import require_memory

COORDINATES = 3  # the first channels; any further ones are properties, such as a colour


def as_clouds(x: Any, most: int) -> Tensor:
    """From an array, which may be padded with NaN, a (points, mask) pair, or a list of clouds of any sizes.

    Repeated points are dropped, or they would move the centre, and a cloud is thinned to at most `most` points.
    """
    if isinstance(x, tuple) and len(x) == 2 and (x[1] is None or np.ndim(x[0]) == 3):
        x = padded_with(torch.nan, _floats(x[0]), None if x[1] is None else as_tensor("mask", x[1]))
    elif isinstance(x, list | tuple) and len(x) and np.ndim(x[0]) == 2:
        return stacked([_named(n, cloud, most) for n, cloud in enumerate(x)])
    clouds = padded_with(0.0, _floats(x), None)
    real = ~clouds[..., :COORDINATES].isnan().all(2)
    if (
        clouds.shape[1] <= most
        and real.any(1).all()
        and (clouds.isfinite().all(2) == real).all()
        and not _may_repeat(clouds)
    ):
        return clouds
    return stacked([_named(n, cloud, most) for n, cloud in enumerate(clouds)])


def cleaned(cloud: np.ndarray, most: int) -> np.ndarray:
    """One cloud without its padding and repeats, and thinned in a way that the points' order does not affect."""
    if cloud.ndim != 2 or cloud.dtype.kind not in "iuf":
        raise ValueError(f"it must hold numbers as (points, channels), got {cloud.dtype} of shape {cloud.shape}")
    real = ~np.isnan(cloud[:, :COORDINATES]).all(1)
    if len(bad := np.flatnonzero(real & ~np.isfinite(cloud).all(1))):
        raise ValueError(f"its point {bad[0]}, counting from 0, holds NaN or infinity; fill it in or drop it")
    if not real.any():
        raise ValueError("it has no points; leave it out")
    cloud = cloud[real]
    order = np.lexsort(cloud.T)
    kept = order[np.r_[True, (cloud[order[1:]] != cloud[order[:-1]]).any(1)]]
    if len(kept) > most:
        kept = kept[np.random.RandomState(0).permutation(len(kept))[:most]]  # a stream that NumPy promises to keep
    return cloud[np.sort(kept)]


def stacked(clouds: Sequence[np.ndarray]) -> Tensor:
    if len(widths := sorted({cloud.shape[1] for cloud in clouds})) > 1:
        raise ValueError(f"every cloud must have the same channels, but some have {widths[0]} and some {widths[1]}")
    shape = (len(clouds), max(map(len, clouds)), widths[0])
    require_memory(12 * int(np.prod(shape)), f"{shape[0]:,} clouds of {shape[1]:,} points", "lower --points")
    padded = np.full(shape, np.nan)
    for place, cloud in zip(padded, clouds, strict=True):
        place[: len(cloud)] = cloud
    return torch.from_numpy(padded)


def _may_repeat(clouds: Tensor) -> bool:
    """Equal points have equal weighted sums, which sorting brings together."""
    sums = torch.stack([(n + 2) ** 0.5 * channel.double() for n, channel in enumerate(clouds.unbind(2))]).sum(0)
    return bool((np.diff(np.sort(sums.cpu().numpy())) == 0).any())


def _named(n: int, cloud: Any, most: int) -> np.ndarray:
    try:
        return cleaned(np.asarray(cloud.detach().cpu() if isinstance(cloud, Tensor) else cloud), most)
    except ValueError as error:
        raise ValueError(f"cloud {n}: {error}") from None


def _floats(points: Any) -> Tensor:
    tensor = as_tensor("points", points)
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.double()
