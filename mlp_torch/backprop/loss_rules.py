"""The rules of the losses: ours, whose formulas are in losses.py, and four of torch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlp_torch import losses
from mlp_torch.backprop.rule import StockRule
from mlp_torch.targets import Targets, checked_scores, distributions, same_shape


class LossRule(StockRule):
    """L = Σ weight · value(s, y) / count, so ∂L/∂s = weight · backward(s, y) / count."""

    def __init__(
        self, formula: type[losses.Formula], targets: Callable[[Any, Tensor, Tensor], Targets], class_axis: int = -1
    ) -> None:
        self.formula, self.targets, self.class_axis = formula, targets, class_axis
        self.forward_text, self.backward_text = formula.forward_text, formula.backward_text

    def prepare(self, loss: nn.Module, scores: Tensor, target: Tensor) -> tuple[Tensor, Targets]:
        """Scores and targets as the formulas take them, with the classes on the last axis."""
        scores = checked_scores(scores)
        if scores.ndim > 2:
            if target.shape == scores.shape:
                target = target.movedim(self.class_axis, -1)
            scores = scores.movedim(self.class_axis, -1)
        return scores, self.targets(loss, scores, target)

    def forward(self, loss: Any, scores: Tensor, target: Tensor) -> tuple[Tensor, Any]:
        s, targets = self.prepare(loss, scores, target)
        return targets.reduce(self.formula.value(s, targets.dense), loss.reduction), (s, targets, scores.dtype)

    def backward(self, loss: Any, saved: Any, grad_loss: Tensor) -> Tensor:
        s, targets, dtype = saved
        scale = grad_loss / targets.divisor() if loss.reduction == "mean" else grad_loss
        grad_s = (targets.weigh(self.formula.backward(s, targets.dense)) * scale).to(dtype)
        return grad_s.movedim(-1, self.class_axis) if s.ndim > 2 else grad_s


class NegativeLogLikelihood(losses.Formula):
    """−Σ y·l for log-probabilities l. It is linear in l, with slope −y."""

    link = "softmax"  # which for log-probabilities is exp
    forward_text = "L = −Σ y·l"
    backward_text = "∂l = −y"

    @staticmethod
    def value(log_p: Tensor, y: Tensor) -> Tensor:
        return losses.information(log_p, y)

    @staticmethod
    def backward(log_p: Tensor, y: Tensor) -> Tensor:
        return -y


class BinaryCrossEntropy(losses.Formula):
    """−y·ln σ(s) − (1 − y)·ln σ(−s). As (ln σ)' = 1 − σ, the slope is −y(1 − σ) + (1 − y)σ = σ(s) − y."""

    link = "sigmoid"
    forward_text = "L = −y·ln σ(s) − (1 − y)·ln σ(−s)"
    backward_text = "∂s = σ(s) − y"

    @staticmethod
    def value(s: Tensor, y: Tensor) -> Tensor:
        return -y * functional.logsigmoid(s) - (1 - y) * functional.logsigmoid(-s)

    @staticmethod
    def backward(s: Tensor, y: Tensor) -> Tensor:
        return torch.sigmoid(s) - y


def _class_targets(loss: nn.CrossEntropyLoss | nn.NLLLoss, scores: Tensor, target: Tensor) -> Targets:
    return distributions(scores, target, loss.weight, getattr(loss, "label_smoothing", 0.0), loss.ignore_index)


def _binary_targets(loss: nn.BCEWithLogitsLoss, scores: Tensor, target: Tensor) -> Targets:
    """`pos_weight` scales y's term but not 1 − y's: the same as moving y, and weighing both terms by their total."""
    targets = same_shape(scores, target)._replace(weight=loss.weight)
    if loss.pos_weight is None:
        return targets
    positive = targets.dense * loss.pos_weight
    total = positive + (1 - targets.dense)
    return targets._replace(dense=positive / torch.where(total == 0, 1.0, total), weight=targets.weigh(total))


LOSS_RULES: dict[type[nn.Module], LossRule] = {
    **{loss: LossRule(loss, loss.targets) for loss in losses.TRAINABLE.values()},
    nn.CrossEntropyLoss: LossRule(losses.CrossEntropyLoss, _class_targets, class_axis=1),
    nn.NLLLoss: LossRule(NegativeLogLikelihood, _class_targets, class_axis=1),
    nn.MSELoss: LossRule(losses.MSELoss, lambda _, scores, target: same_shape(scores, target)),
    nn.BCEWithLogitsLoss: LossRule(BinaryCrossEntropy, _binary_targets),
}
