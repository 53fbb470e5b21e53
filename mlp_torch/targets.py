"""Labels, as users give them, turned into what a loss's formula takes: one target per score.

Shapes and dtypes are checked here. Values are never read, since that would wait for the GPU and break `vmap`: an
invalid label becomes NaN instead.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Targets(NamedTuple):
    """What makes every loss the same sum: Σ weight · value(score, dense), divided by `divisor` for a mean."""

    dense: Tensor  # shaped as the scores
    shape: tuple[int, ...]  # of the unreduced losses
    weight: Tensor | None = None  # broadcasts to the scores; None is 1
    counts: Tensor | None = None  # how much each unreduced loss counts in a mean; None is 1
    classes: bool = False  # whether the last axis holds one row's competing classes

    def weigh(self, terms: Tensor) -> Tensor:
        return terms if self.weight is None else terms * self.weight

    def divisor(self, batches: int = 1) -> Tensor | int:
        """What a mean divides by, for each of `batches` equal runs of rows. Rows that count for nothing give 0."""
        if self.counts is None:
            return math.prod(self.shape) // batches
        total = self.counts.reshape(batches, -1).sum(1).squeeze(0)
        return torch.where(total == 0, 1.0, total)

    def reduce(self, terms: Tensor, reduction: str) -> Tensor:
        """The loss, from one unweighted term per score."""
        terms = self.weigh(terms)
        if reduction == "none":
            return terms.sum(-1) if terms.ndim > len(self.shape) else terms.reshape(self.shape)
        if reduction == "mean" and self.counts is None and terms.numel() == math.prod(self.shape):
            return terms.mean()
        return terms.sum() / self.divisor() if reduction == "mean" else terms.sum()


def checked_scores(scores: Tensor) -> Tensor:
    """Scores in at least float32, as autocast hands over half precision."""
    if not scores.is_floating_point():
        raise ValueError(f"scores must be floating point, got {scores.dtype}; pass the model's output first")
    return scores if scores.dtype in (torch.float32, torch.float64) else scores.float()


def same_shape(scores: Tensor, target: Tensor) -> Targets:
    """One number per score, never broadcast."""
    if target.shape != scores.shape:
        hint = "for one output column, pass target[:, None]" if scores.shape == (*target.shape, 1) else ""
        raise ValueError(
            f"target must have the output's shape {tuple(scores.shape)}, got {tuple(target.shape)}; "
            + (hint or "give the model one output per target")
        )
    return Targets(target.to(scores.dtype), target.shape)


def signs(scores: Tensor, target: Tensor) -> Targets:
    """±1 per score: from a binary label for each score, or one-versus-rest from class indices.

    >>> signs(torch.zeros(3), torch.tensor([0, 1, 2])).dense
    tensor([-1.,  1., nan])
    >>> signs(torch.zeros(1, 3), torch.tensor([2])).dense
    tensor([[-1., -1.,  1.]])
    """
    if target.shape == scores.shape or (*target.shape, 1) == scores.shape or target.shape == (*scores.shape, 1):
        label = (target.detach() if target.requires_grad else target).to(scores.dtype)
        label = label if label.shape == scores.shape else label.reshape(scores.shape)
        if target.dtype == torch.bool:
            return Targets((2 * label).sub_(1), target.shape)
        valid = label.sign().eq_(label)  # 1 for −1, 0 and 1. On a CPU, adding 0·valid/valid is far faster than `where`
        return Targets(torch.threshold(label, 0, -1).addcdiv(valid, valid, value=0), target.shape)
    hit, weight = _one_hot(scores, target)
    return Targets(hit.mul_(2).sub_(1), target.shape, weight, classes=True)


def distributions(
    scores: Tensor,
    target: Tensor,
    class_weight: Tensor | None = None,
    smoothing: float = 0.0,
    ignore: int | None = None,
) -> Targets:
    """A row of probabilities per row of scores, from class indices or from probabilities.

    Class weights scale the probabilities. Each row is then divided by its sum, which becomes the row's weight, so the
    formulas only ever see rows that add up to 1.
    """
    classes = class_count(scores, class_weight)
    given = target.is_floating_point() and target.shape == scores.shape
    counts = None
    if given:
        dense, weight = target.to(scores.dtype), scores.new_ones(())
    else:
        dense, weight = _one_hot(scores, target)
        if ignore is not None:
            weight = torch.where((target.long() == ignore)[..., None], 0.0, weight)
            counts = weight
        if class_weight is not None:
            counts = weight * (dense * class_weight.to(dense.dtype)).sum(-1, keepdim=True)
    if smoothing:
        dense = dense * (1 - smoothing) + smoothing / classes
    if class_weight is not None:
        dense = dense * class_weight.to(dense.dtype)
    if given or class_weight is not None:
        total = dense.sum(-1, keepdim=True)
        dense, weight = dense / torch.where(total == 0, 1.0, total), weight * total
    return Targets(dense, scores.shape[:-1], weight, counts, classes=True)


def class_count(scores: Tensor, class_weight: Tensor | None = None) -> int:
    if scores.ndim == 0:
        raise ValueError("scores must have a last axis with one score per class, got a single number")
    if class_weight is not None and class_weight.shape != scores.shape[-1:]:
        raise ValueError(f"weight must hold one number for each of {scores.shape[-1]} classes, got {class_weight}")
    return scores.shape[-1]


def class_indices(scores: Tensor, target: Tensor) -> Tensor:
    """One index per row of scores: (...)."""
    if target.shape != scores.shape[:-1]:
        raise ValueError(
            f"target must hold one class index per row, of shape {tuple(scores.shape[:-1])}, or floats of the scores' "
            f"shape {tuple(scores.shape)}; got {target.dtype} of shape {tuple(target.shape)}"
        )
    if target.is_floating_point():
        raise ValueError(f"class indices must be integers, got {target.dtype}; pass target.long()")
    return target.long()


def _one_hot(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """1 at each row's class, and a weight per row that is NaN where the index is out of range."""
    classes, index = class_count(scores), class_indices(scores, target)[..., None]
    inside = index.clamp(0, classes - 1)
    hit = scores.new_zeros(scores.shape).scatter(-1, inside, 1.0)
    return hit, (valid := (index == inside).to(scores.dtype)) / valid
