"""PointNet (Qi, Su, Mo and Guibas, 2017) without its transform networks: one MLP for every point, a max, and a head."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mlp_torch.activations import ACTIVATIONS
from mlp_torch.augment import Augment
from mlp_torch.checks import one_of
from mlp_torch.masked import MaskedBatchNorm, MaskedMaxPool, MaskedSequential, ZeroPadding, padded_with
from mlp_torch.mlp import MLP, Sliceable
from mlp_torch.recipe import NORM_NAMES
from mlp_torch.runtime import evaluating


class SharedMLP(MaskedSequential, MLP):
    """An MLP for each point alike, whose last layer is a hidden one too: (B, N, sizes[0]) -> (B, N, sizes[-1]).

    Layer norm leaves that last layer out. There it would tie a point's channels together, so that the gradient of each
    no longer reached its winner's one channel alone.
    """

    NORMS = MLP.NORMS | {"batch": MaskedBatchNorm}

    def __init__(self, sizes: Iterable[int], activation: str, norm: str | None, bias: bool) -> None:
        super().__init__(sizes, activation, 0.0, norm, bias)
        if self.arguments["norm"] == "batch":
            self[-1].bias = None
            self.append(MaskedBatchNorm(self[-1].out_features))
        self.append(ACTIVATIONS[self.arguments["activation"]].module())


class PointNet(Sliceable, MaskedSequential):
    """Scores for whole clouds, whatever the order of their points: (B, N, C) and a mask (B, N) -> (B, head_sizes[-1]).

    The mask is True on real points. What the padding holds, even NaN, affects no output, gradient or statistic.

    Args:
        point_sizes: A point's channels, then the widths of the layers that all points share.
        head_sizes: The last of those widths again, then the head's hidden widths and the number of outputs.
        activation, bias: As for `MLP`, in both parts.
        norm: "batch" or "layer" in both parts, or "head" for batch norm only after the pool, where it costs little.
        dropout: In the head.
        rotate, jitter, normals: Random changes to the points in training; see `augment.Augment`.

    >>> model, points = PointNet([3, 16, 32], [32, 16, 4]), torch.randn(2, 100, 3)
    >>> model(points).shape, torch.allclose(model(points), model(points.flip(1)))
    (torch.Size([2, 4]), True)
    """

    shared: SharedMLP
    head: MLP

    def __init__(
        self,
        point_sizes: Iterable[int],
        head_sizes: Iterable[int],
        activation: str = "relu",
        dropout: float = 0.0,
        norm: str | None = None,
        bias: bool = True,
        rotate: str | None = None,
        jitter: float = 0.0,
        normals: bool = False,
    ) -> None:
        norm = None if norm is None else one_of("norm", norm, NORM_NAMES)
        shared = SharedMLP(point_sizes, activation, None if norm == "head" else norm, bias)
        head = MLP(head_sizes, activation, dropout, "batch" if norm == "head" else norm, bias)
        augment, arguments = Augment(rotate, jitter, normals), dict(head.arguments, norm=norm)
        del arguments["sizes"]
        point_sizes, head_sizes = list(shared.arguments["sizes"]), list(head.arguments["sizes"])
        if point_sizes[-1] != head_sizes[0]:
            raise ValueError(
                f"head_sizes must start with the last of point_sizes, {point_sizes[-1]}, which is the width that is "
                f"pooled; got {head_sizes}"
            )
        changes = {"augment": augment} if augment.rotate or augment.jitter else {}
        pooled = {"pooled_norm": nn.BatchNorm1d(head_sizes[0])} if norm == "head" else {}
        layers = {
            "padding": ZeroPadding(),
            **changes,
            "shared": shared,
            "pool": MaskedMaxPool(),
            **pooled,
            "head": head,
        }
        super().__init__(OrderedDict(layers))
        self.arguments: dict[str, Any] = {"point_sizes": point_sizes, "head_sizes": head_sizes, **arguments}
        self.arguments |= {"rotate": augment.rotate, "jitter": augment.jitter, "normals": augment.normals}

    @torch.no_grad()
    def critical_points(self, points: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, N), True on the points that win some channel's max. In evaluation they alone give the same output.

        A channel on which all of a cloud's points tie, such as a ReLU that is off everywhere, singles none out.
        """
        with evaluating(self):
            features = self.shared(padded_with(0.0, points, mask), mask)
        top, winners = padded_with(-torch.inf, features, mask).max(1)
        decided = top > padded_with(torch.inf, features, mask).amin(1)
        counted = decided | (~decided.any(1, keepdim=True) & top.isfinite())
        wins = torch.zeros(points.shape[:2], dtype=torch.int64, device=points.device)
        return wins.scatter_add_(1, winners, counted.long()) > 0
