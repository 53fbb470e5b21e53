"""The losses, each with its derivative under its formula.

`value(s, y)` gives one term per score and `backward(s, y)` the derivative of their sum by s. targets.py prepares `y`
and applies weights and the reduction. The GPU kernels are compiled from these same `backward` functions, so those use
only arithmetic and the operations in engine/kernels/ops.py.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlp_torch.checks import number, one_of
from mlp_torch.softmax import log_softmax, softmax
from mlp_torch.targets import Targets, checked_scores, class_count, class_indices, distributions, same_shape, signs

NO_CLASS = -(2**62)  # as torch's `ignore_index`, so that no label is ignored


class Formula:
    """A loss's two formulas, as code and as text."""

    forward_text: ClassVar[str]
    backward_text: ClassVar[str]
    value: ClassVar[Callable[..., Tensor]]
    backward: ClassVar[Callable[..., Tensor]]
    link: ClassVar[str | None] = None  # "softmax" or "sigmoid", where that turns the scores into probabilities
    classifies: ClassVar[bool] = True


class Loss(Formula, nn.Module):
    """`loss(scores, target)`, for any leading batch dimensions. `reduction` is "mean", "sum" or "none"."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = one_of("reduction", reduction, ("mean", "sum", "none"))

    def targets(self, scores: Tensor, target: Tensor) -> Targets:
        raise NotImplementedError

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        scores = checked_scores(scores)
        return self.reduced(scores, self.targets(scores, target))

    def reduced(self, s: Tensor, targets: Targets) -> Tensor:
        """What autograd differentiates. Where torch has one operator for it, a loss may call that instead."""
        return targets.reduce(self.value(s, targets.dense), self.reduction)


class MarginLoss(Loss):
    """A function of the margin m = y·s, which is positive when score s has the sign of label y = ±1.

    Since ∂m/∂s = y, the derivative by s is y times the slope in m. A score with a label of its own (±1, 0/1 or bool) is
    a binary decision. K scores with a class index are one-versus-rest, summed over the classes.
    """

    def targets(self, scores: Tensor, target: Tensor) -> Targets:
        return signs(scores, target)


class ZeroOneLoss(MarginLoss):
    """[m ≤ 0], the share of mistakes; with K scores, of wrong top scores. A NaN score is a mistake.

    It is flat wherever it has a slope at all, so it is a metric and cannot be trained on.

    >>> ZeroOneLoss()(torch.tensor([2.0, -1.0, 0.0, 3.0]), torch.tensor([1, 1, 1, 1]))
    tensor(0.5000)
    """

    forward_text = "L = [y·s ≤ 0]"

    @staticmethod
    def value(s: Tensor, y: Tensor) -> Tensor:
        return torch.where(y * s > 0, 0.0, y.abs())  # |y| is 1, or NaN for an invalid label

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        scores = checked_scores(scores)
        targets = self.targets(scores, target)
        if not targets.classes:
            return targets.reduce(self.value(scores, targets.dense), self.reduction)
        wrong = (scores.argmax(-1) != target) | scores.isnan().any(-1)
        return targets.reduce(wrong[..., None].to(scores.dtype), self.reduction)


class SquaredLoss(MarginLoss):
    """(m − 1)², with slope 2(m − 1). It also punishes scores that are right by more than 1."""

    forward_text = "L = (y·s − 1)²"
    backward_text = "∂s = 2y(y·s − 1)"

    @staticmethod
    def value(s: Tensor, y: Tensor) -> Tensor:
        return (y * s - 1) ** 2

    @staticmethod
    def backward(s: Tensor, y: Tensor) -> Tensor:
        return 2 * y * (y * s - 1)

    def reduced(self, s: Tensor, targets: Targets) -> Tensor:
        return _squared_error(s, targets, self.reduction)  # as y² = 1, (y·s − 1)² = (s − y)²


class HingeLoss(MarginLoss):
    """max(0, 1 − m), with slope −1 below m = 1 and 0 from there on, the corner included.

    >>> HingeLoss("none")(torch.tensor([2.0, 0.5, 0.5]), torch.tensor([1, 1, -1]))
    tensor([0.0000, 0.5000, 1.5000])
    """

    forward_text = "L = max(0, 1 − y·s)"
    backward_text = "∂s = −y·[y·s < 1]"

    @staticmethod
    def value(s: Tensor, y: Tensor) -> Tensor:
        return torch.relu(1 - y * s)  # whose slope at its corner is the flat side's

    @staticmethod
    def backward(s: Tensor, y: Tensor) -> Tensor:
        return torch.where(y * s >= 1, 0.0, -y)


class LogisticLoss(MarginLoss):
    """ln(1 + e^−m) = −ln σ(m), with slope −e^−m / (1 + e^−m) = −σ(−m). Neither form overflows."""

    link = "sigmoid"
    forward_text = "L = ln(1 + exp(−y·s))"
    backward_text = "∂s = −y·σ(−y·s)"

    @staticmethod
    def value(s: Tensor, y: Tensor) -> Tensor:
        return functional.softplus(-y * s, threshold=40)  # from there on, ln(1 + e^x) rounds to x in float64 too

    @staticmethod
    def backward(s: Tensor, y: Tensor) -> Tensor:
        return -y * torch.sigmoid(-y * s)


class PerceptronLoss(MarginLoss):
    """max(0, −m). The slope is −1 up to and including m = 0, or zero weights would never move."""

    forward_text = "L = max(0, −y·s)"
    backward_text = "∂s = −y·[y·s ≤ 0]"

    @staticmethod
    def value(s: Tensor, y: Tensor) -> Tensor:
        m = y * s
        return torch.where(m > 0, 0.0, -m)

    @staticmethod
    def backward(s: Tensor, y: Tensor) -> Tensor:
        return torch.where(y * s > 0, 0.0, -y)


class MSELoss(Loss):
    """(s − y)², with slope 2(s − y), averaged over every output. The target must have the output's shape."""

    classifies = False
    forward_text = "L = (s − y)²"
    backward_text = "∂s = 2(s − y)"

    @staticmethod
    def value(s: Tensor, y: Tensor) -> Tensor:
        return (s - y) ** 2

    @staticmethod
    def backward(s: Tensor, y: Tensor) -> Tensor:
        return 2 * (s - y)

    def targets(self, scores: Tensor, target: Tensor) -> Targets:
        return same_shape(scores, target)

    def reduced(self, s: Tensor, targets: Targets) -> Tensor:
        return _squared_error(s, targets, self.reduction)


class CrossEntropyLoss(Loss):
    """−Σ y·ln p with p = softmax(s), for scores (..., K) and class indices (...) or probabilities (..., K).

    As ln p_k = s_k − ln Σ e^s, its derivative by s_j is [k = j] − p_j. Summing over k with Σ y = 1 leaves p − y.
    `weight` has one number per class; it and `label_smoothing` mean what they do in `nn.CrossEntropyLoss`.

    >>> CrossEntropyLoss()(torch.tensor([[0.0, 0.0, -torch.inf]]), torch.tensor([1]))
    tensor(0.6931)
    """

    link = "softmax"
    forward_text = "L = −Σ y·ln softmax(s)"
    backward_text = "∂s = softmax(s) − y"
    weight: Tensor | None

    @staticmethod
    def value(s: Tensor, y: Tensor) -> Tensor:
        return information(log_softmax(s), y)

    @staticmethod
    def backward(s: Tensor, y: Tensor) -> Tensor:
        return softmax(s) - y

    def __init__(
        self, weight: Tensor | Sequence[float] | None = None, label_smoothing: float = 0.0, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.label_smoothing = 1.0 if label_smoothing == 1 else number("label_smoothing", label_smoothing, below=1)
        if weight is not None:
            weight = torch.as_tensor(weight).detach().clone()
            if weight.ndim != 1 or not (weight.isfinite() & (weight >= 0)).all():
                raise ValueError(f"weight must hold one finite number of at least 0 per class, got {weight.tolist()}")
        self.register_buffer("weight", weight)

    def targets(self, scores: Tensor, target: Tensor) -> Targets:
        return distributions(scores, target, self.weight, self.label_smoothing)

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        """The same sum as the formula's, without first making a normalised row of every target."""
        scores, smoothing = checked_scores(scores), self.label_smoothing
        weight = None if self.weight is None else self.weight.to(scores.dtype)
        classes = class_count(scores, weight)
        if target.is_floating_point() and target.shape == scores.shape:
            y = target * (1 - smoothing) + smoothing / classes if smoothing else target.to(scores.dtype)
            terms = self.value(scores, y if weight is None else y * weight)
            return Targets(y, scores.shape[:-1]).reduce(terms.to(scores.dtype), self.reduction)
        index = class_indices(scores, target)
        if scores.ndim != 2:
            scores, index = scores.reshape(-1, classes), index.reshape(-1)
        own_mean = weight is not None and self.reduction == "mean"  # torch's is NaN where no row counts
        reduction = "sum" if own_mean else self.reduction
        loss = functional.cross_entropy(scores, index, weight, None, NO_CLASS, None, reduction, smoothing)
        if weight is not None and own_mean:
            return loss / ((total := weight[index].sum()) + (total == 0))
        return loss.view(target.shape) if reduction == "none" else loss


def _squared_error(s: Tensor, targets: Targets, reduction: str) -> Tensor:
    if reduction == "none" or targets.classes:
        return targets.reduce(functional.mse_loss(s, targets.dense, reduction="none"), reduction)
    return functional.mse_loss(s, targets.dense, reduction=reduction)


def information(log_p: Tensor, y: Tensor) -> Tensor:
    """−y·ln p, taking 0·ln 0 as 0 so that a class which is not the target may be ruled out with a score of −inf."""
    surprise, most = y.new_zeros(()) - log_p, torch.finfo(log_p.dtype).max
    # The cap is finite where y is 0 and overflows elsewhere. It is applied behind autograd's back, to which it would
    # cost several passes and change no gradient.
    surprise.detach().clamp_max_(torch.add(surprise.new_full((), most), y.detach(), alpha=most))
    return y * surprise


TRAINABLE: dict[str, type[Loss]] = {
    "cross_entropy": CrossEntropyLoss,
    "mse": MSELoss,
    "logistic": LogisticLoss,
    "hinge": HingeLoss,
    "squared": SquaredLoss,
    "perceptron": PerceptronLoss,
}
LOSSES: dict[str, type[Loss]] = TRAINABLE | {"zero_one": ZeroOneLoss}


class FunctionLoss(nn.Module):
    """A plain function of (scores, target) as a module. It has no rule, so autograd differentiates it."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        return self.function(scores, target)


def trainable(loss: Callable[..., Tensor] | str) -> nn.Module:
    """The loss, built from its name if need be, once it is known to give one number with a useful slope."""
    if isinstance(loss, str):
        loss = LOSSES[one_of("loss", loss, LOSSES)]()
    if isinstance(loss, type) or not callable(loss):
        raise ValueError(f"loss must be a name, a function or an instance such as losses.MSELoss(), got {loss!r}")
    if not isinstance(loss, nn.Module):
        return FunctionLoss(loss)
    if isinstance(loss, ZeroOneLoss):
        raise ValueError(
            "the 0-1 loss cannot be trained on: its slope is 0 wherever it has one, so no weight would move. "
            "Train on the logistic, hinge or cross_entropy loss, and keep the 0-1 loss as a metric"
        )
    if getattr(loss, "reduction", None) == "none":
        raise ValueError('a gradient needs one number, but the loss has reduction="none"; use "mean" or "sum"')
    return loss
