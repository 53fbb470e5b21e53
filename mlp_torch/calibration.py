"""Makes a classifier's probabilities mean what they say, without changing any of its answers."""

import torch
from torch import Tensor, nn

from mlp_torch.runtime import rows_at_once


@torch.no_grad()
def calibrate(network: nn.Module, x: tuple[Tensor, ...], y: Tensor) -> float:
    """Scale the last layer by the factor that gives the lowest log loss on these unseen rows, and return that factor.

    One imagined mistake is spread over the rows, or rows that are all answered rightly would ask for certainty.
    """
    parts = zip(*(argument.split(rows_at_once(x[0].shape, y.device)) for argument in x), strict=True)
    scores = torch.cat([network(*part) for part in parts]).double()
    doubt = 1 / (len(y) + 1)
    aim = ((1 - doubt) * scores.gather(1, y[:, None])[:, 0] + doubt * scores.mean(1)).mean()
    low, high = 0.25, 8.0
    for _ in range(20):  # the loss is convex in the factor, with the slope E[score] − aim
        factor = (low * high) ** 0.5
        slope = ((factor * scores).softmax(1) * scores).sum(1).mean() - aim
        low, high = (low, factor) if slope > 0 else (factor, high)
    scale_scores(network, factor)
    return factor


@torch.no_grad()
def scale_scores(network: nn.Module, factor: float) -> None:
    for parameter in list(network.modules())[-1].parameters():
        parameter.mul_(factor)
