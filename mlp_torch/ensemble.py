"""Several networks that answer as one."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional


class Ensemble(nn.Module):
    """Averages its members. Like each of them, it returns scores.

    With a `link` ("softmax" or "sigmoid") it averages probabilities, and returns the scores that give that average.
    """

    def __init__(self, members: Iterable[nn.Module], link: str | None = None) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.link = link

    def forward(self, *inputs: Tensor | None, **named: Tensor | None) -> Tensor:
        scores = torch.stack([member(*inputs, **named) for member in self.members])  # (members, ..., K)
        if self.link == "softmax":
            return scores.log_softmax(-1).logsumexp(0) - math.log(len(self.members))
        if self.link == "sigmoid":  # ln(Σ p / Σ (1 − p)); ONNX would take `logsigmoid` in two steps, and overflow
            return (-functional.softplus(-scores, 1, 40)).logsumexp(0) - (
                -functional.softplus(scores, 1, 40)
            ).logsumexp(0)
        return scores.mean(0)


def networks_of(model: nn.Module) -> list[nn.Module]:
    """An ensemble's members, or any other model by itself."""
    return list(model.members) if isinstance(model, Ensemble) else [model]
