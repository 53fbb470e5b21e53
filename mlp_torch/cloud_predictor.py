"""A predictor that centres and scales point clouds as its training clouds were."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlp_torch.data import sources
from mlp_torch.data.clouds.scaling import CloudScaler
from mlp_torch.data.examples import Examples
from mlp_torch.ensemble import networks_of
from mlp_torch.masked import padded_with
from mlp_torch.pointnet import PointNet
from mlp_torch.predictor import Predictor
from mlp_torch.recipe import Reading


class CloudPredictor(Predictor):
    """Takes (clouds, points, channels), which may be padded with NaN; (points, mask); a list of clouds; or a path."""

    scaler: CloudScaler

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return super().forward(padded_with(torch.nan, x, mask))

    def read(self, source: Any, reading: Reading, labelled: bool = True) -> Examples:
        sources.require_used(reading, source)
        return sources.read(os.fspath(source), True, None, labelled, True, self.scaler.points, self.scaler.all_channels)

    def rows(self, x: Any) -> Tensor:
        return self.scaler.checked(self.read(x, Reading(), labelled=False).x if isinstance(x, str | os.PathLike) else x)

    def critical_points(self, x: Any) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each cloud, the points that were used and which of them win a max, in any member."""
        found = []
        for cloud in self.rows(x):
            cloud = cloud[~cloud[:, 0].isnan()]
            networks = [network for network in networks_of(self.model) if isinstance(network, PointNet)]
            critical = torch.cat([network.critical_points(*self.inputs(cloud[None])) for network in networks]).any(0)
            found.append((cloud.cpu().numpy(), critical.cpu().numpy()))
        return found
