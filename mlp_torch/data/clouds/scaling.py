"""Centres and scales each cloud by itself, and standardises its points' further channels."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mlp_torch.data.clouds.batch import COORDINATES, as_clouds
from mlp_torch.data.outliers import NO_LIMIT
from mlp_torch.data.scaling import FAR, Scaler, clipped, in_blocks


class CloudScaler(nn.Module):
    """Clouds padded with NaN -> the network's (points, mask), each with mean 0 and a root-mean-square radius of 1.

    The work is in float64, where survey coordinates in the millions keep their millimetres.
    """

    mean: Tensor
    scale: Tensor
    limits: Tensor | None

    def __init__(
        self,
        points: int,
        mean: Tensor,
        scale: Tensor,
        normals: bool,
        needs_float64: bool,
        limits: Tensor | None = None,
        all_channels: bool = False,
    ) -> None:
        super().__init__()
        self.needs_float64 = needs_float64
        self.all_channels = all_channels  # of a .ply file; format 1 read only a cloud's colours
        self.points, self.normals, self.width, self.shape = points, normals, len(mean), (points, len(mean))
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)
        self.register_buffer("limits", limits)

    @classmethod
    def fit(cls, x: Tensor, rows: Tensor, points: int) -> Self:
        """Channels 3 to 5 are left as they are if they hold unit vectors, which are taken for normals."""
        real = torch.zeros(x.shape[:2], dtype=torch.bool).index_fill_(0, rows, True) & ~x[..., 0].isnan()
        channels = Scaler.fit(flat := x.flatten(0, 1), used := real.flatten().nonzero()[:, 0])
        lengths = flat[used[:: -(-len(used) // 10_000)], COORDINATES : 2 * COORDINATES].norm(dim=1)
        normals = x.shape[2] >= 2 * COORDINATES and bool(((lengths - 1).abs() < 0.02).double().mean() > 0.9)
        low, high = np.nanmin(place := x[..., :COORDINATES].numpy(), 1), np.nanmax(place, 1)
        far = channels.needs_float64 or bool((abs(low).max(1) > FAR * (high - low).max(1)).any())
        geometry = slice(COORDINATES * (1 + normals))
        channels.mean[geometry], channels.scale[geometry] = 0, 1
        if channels.limits is not None:
            channels.limits[0, geometry], channels.limits[1, geometry] = -NO_LIMIT, NO_LIMIT
        return cls(points, channels.mean, channels.scale, normals, far, channels.limits, all_channels=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        real = ~x[..., :1].isnan()
        x = (clipped(x.double(), self.limits) - self.mean) / self.scale
        place = x[..., :COORDINATES]
        count = real.double().sum(1, keepdim=True)
        place = torch.where(real, place - torch.where(real, place, 0.0).sum(1, keepdim=True) / count, 0.0)
        squared = (place * place).sum((1, 2), keepdim=True) / count
        place = place / torch.where(squared > 0, squared, 1.0).sqrt()
        return torch.cat([place, torch.where(real, x[..., COORDINATES:], 0.0)], 2), real[..., 0]

    def apply_to(self, x: Tensor) -> tuple[Tensor, ...]:
        """In float32, and without a mask if there is no padding."""
        scaled, mask = in_blocks(lambda part: self(part)[0], x, *x.shape[1:]), ~x[..., 0].isnan()
        return (scaled,) if mask.all() else (scaled, mask)

    def checked(self, x: Any, name: str = "x") -> Tensor:
        """x as padded clouds with training's channels. A model of coordinates alone passes over any others."""
        clouds = as_clouds(x, self.points)
        if clouds.shape[2] != self.width and not self.width == COORDINATES < clouds.shape[2] <= max(
            16, clouds.shape[1]
        ):
            raise ValueError(
                f"each point of {name} must have {self.width} channels as in training, got {clouds.shape[2]}; "
                "give the clouds as (clouds, points, channels)"
            )
        return clouds[..., : self.width]

    def example(self) -> Tensor:
        return self.mean + torch.arange(4, device=self.mean.device)[:, None] * self.scale

    def describe(self) -> dict[str, Any]:
        flags = {"normals": self.normals, "needs_float64": self.needs_float64, "all_channels": self.all_channels}
        return {"points": self.points, **{name: tensor.cpu() for name, tensor in self.named_buffers()}, **flags}
