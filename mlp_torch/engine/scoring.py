"""Scores a network on the validation rows, on the device."""

import torch
from torch import Tensor, nn

from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.engine.members import ModelWithLoss
from mlp_torch.engine.rows import Rows
from mlp_torch.runtime import rows_at_once
from mlp_torch.softmax import softmax
from mlp_torch.targets import Targets


class Scorer:
    """Measures `names`. The best epoch is the one with the lowest `val_score`, which is

    - the Brier score, weighted as the loss weighs rows, where the loss defines probabilities;
    - the balanced error (the mean of the classes' error rates) for the other margin losses, whose own values can be
      lowered by shrinking every score or by always answering the majority class;
    - the loss itself for regression, and for a loss that we do not know.
    """

    def __init__(self, loss: nn.Module) -> None:
        self.loss = loss
        rule = LOSS_RULES.get(type(loss))
        self.rule = rule if rule and rule.formula.classifies else None
        self.names = ["val_score", "val_loss", *(["val_accuracy"] if self.rule else [])]

    def __call__(self, network: nn.Module, rows: Rows) -> Tensor:
        return self.measures(self.sums(network, rows), len(rows))

    def sums(self, network: nn.Module, rows: Rows) -> list[Tensor]:
        """Over those rows. The sums of several sets of rows add up."""
        size = rows_at_once(rows.x[0].shape, rows.index.device)
        parts = (self._sums(network, *rows.take(part)) for part in rows.index.split(size))
        sums = next(parts)
        for part in parts:
            sums = [total + more for total, more in zip(sums, part, strict=True)]
        return sums

    def measures(self, sums: list[Tensor], rows: int) -> Tensor:
        loss = sums[0] / rows
        if self.rule is None:
            return torch.stack([loss, loss])
        _, wrong, cases, *brier = sums
        score = brier[0] / brier[1].clamp(min=1e-30) if brier else (wrong / cases).nanmean()
        return torch.stack([score, loss, 1 - wrong.sum() / cases.sum().clamp(min=1)])

    def _sums(self, network: nn.Module, x: tuple[Tensor, ...], y: Tensor) -> list[Tensor]:
        scores = network(*x)
        own = network.loss if isinstance(network, ModelWithLoss) else self.loss
        loss = own(scores, y) * rows_counted(self.loss, len(y))
        if self.rule is None:
            return [loss]
        scores, targets = self.rule.prepare(self.loss, scores, y)
        sums = [loss, *mistakes(scores, targets)]
        if self.rule.formula.link:
            truth = targets.dense.clamp(min=0)  # ±1 as probabilities
            p = softmax(scores) if self.rule.formula.link == "softmax" else scores.sigmoid()
            weight = targets.weigh(torch.ones_like(p))
            sums += [(weight * (p - truth) ** 2).sum(), weight.sum() / (p.shape[-1] if targets.classes else 1)]
        return sums


def rows_counted(loss: nn.Module, rows: int) -> int:
    """What to multiply a batch's loss by to get the sum over its rows."""
    return 1 if getattr(loss, "reduction", None) == "sum" else rows


def mistakes(scores: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """For each true class, how many cases are answered wrongly and how many there are."""
    if targets.classes:
        label, classes = targets.dense.argmax(-1, keepdim=True), scores.shape[-1]
        wrong = scores.argmax(-1, keepdim=True) != label
    else:
        label, classes = (targets.dense > 0.5)[..., None], 2
        wrong = (scores > 0)[..., None] != label
    case = label == torch.arange(classes, device=scores.device)
    if targets.classes and targets.weight is not None:
        case &= targets.weight > 0  # leave out the rows that the loss ignores
    wrongs, cases = ((marks.reshape(-1, classes).sum(0).to(scores.dtype)) for marks in (case & wrong, case))
    return wrongs, cases
