"""Random turns and jitter for point clouds. As a layer they run on the model's device, and only in training."""

import torch
from torch import Tensor, nn

from mlp_torch.checks import number, one_of
from mlp_torch.recipe import ROTATIONS


class Augment(nn.Module):
    """Turns each cloud by its own angle and moves each point a little: (B, N, C) -> (B, N, C).

    Args:
        rotate: The axis to turn round, "x", "y" or "z", or "all" for any orientation.
        jitter: The standard deviation of the noise on each coordinate.
        normals: Whether channels 3 to 5 are a direction, which turns with the coordinates in channels 0 to 2.
    """

    def __init__(self, rotate: str | None = None, jitter: float = 0.0, normals: bool = False) -> None:
        super().__init__()
        self.rotate = None if rotate is None else one_of("rotate", rotate, ROTATIONS)
        self.jitter, self.normals = number("jitter", jitter), bool(normals)

    def extra_repr(self) -> str:
        return f"rotate={self.rotate}, jitter={self.jitter}, normals={self.normals}"

    def forward(self, points: Tensor) -> Tensor:
        if not self.training:
            return points
        turn, noise = self.draw(points)
        return points @ turn + noise

    def draw(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """A matrix for each cloud, (B, C, C), and the noise, (B, N, C)."""
        clouds, _, channels = points.shape
        if self.rotate and channels < (needed := 6 if self.normals else 3):
            raise ValueError(f"turning a cloud needs at least {needed} channels, got {channels}; drop rotate")
        turn = torch.eye(channels, dtype=points.dtype, device=points.device).repeat(clouds, 1, 1)
        if self.rotate:
            turn[:, :3, :3] = rotation = _rotation(self.rotate, turn.new_empty(clouds, 4).normal_())
            if self.normals:
                turn[:, 3:6, 3:6] = rotation
        noise = torch.zeros_like(points)
        if self.jitter:
            noise[..., :3] = self.jitter * torch.randn_like(points[..., :3])
        return turn, noise


def _rotation(axis: str, normal: Tensor) -> Tensor:
    """Uniformly random rotations (B, 3, 3), as a unit quaternion in a direction drawn from (B, 4) normal numbers."""
    for n, name in enumerate("xyz", 1):
        if axis not in (name, "all"):
            normal[:, n] = 0
    w, x, y, z = nn.functional.normalize(normal).unbind(1)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)],
        [2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)],
        [2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)],
    ]
    return torch.stack([torch.stack(row, 1) for row in rows], 1)
