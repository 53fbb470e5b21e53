"""Reads the labels' values once, before training or a check, which the losses themselves never do."""

import torch
from torch import Tensor, nn

from mlp_torch import losses
from mlp_torch.backprop.broadcasting import shape_fault
from mlp_torch.backprop.loss_rules import LOSS_RULES


def check_labels(loss: nn.Module, scores: Tensor, sample: Tensor, y: Tensor, name: str = "y") -> None:
    """Raise unless `loss` can judge all of `y`. `scores` are the model's for `sample`, which is some rows of `y`."""
    rule = LOSS_RULES.get(type(loss))
    if rule is None:
        require_fitting_shape(loss, scores, sample, name)
        value = loss(scores, sample)
        if not isinstance(value, Tensor) or value.ndim:
            raise ValueError(f"{type(loss).__name__} must return one number for a batch; take its mean")
        return
    try:
        prepared, targets = rule.prepare(loss, scores, sample)
    except ValueError as error:
        rows = "" if sample.shape == y.shape else f" (judged on {len(sample)} rows)"
        raise ValueError(
            f"{name} of shape {tuple(y.shape)} does not suit {type(loss).__name__}{rows}: {error}"
        ) from None
    classes, y = prepared.shape[-1:].numel(), y if y.is_floating_point() else y.long()
    if targets.classes and y.is_floating_point():
        total = y.sum(rule.class_axis if y.ndim > 2 else -1)
        _require(y >= 0, y, f"{name} must hold probabilities", "pass class indices as integers")
        _require((total - 1).abs() < 1e-2, total, f"each row of {name} must add up to 1", "divide it by its sum")
    elif targets.classes:
        valid = ((y >= 0) & (y < classes)) | (y == getattr(loss, "ignore_index", 0))
        remedy = "number the classes from 0, and give the model one output for each"
        _require(valid, y, f"{name} must hold class indices from 0 to {classes - 1}", remedy)
    elif isinstance(loss, losses.MarginLoss):
        negative = -1 if (y == -1).any() else 0
        remedy = "for more classes give the model one output for each, and to regress use the mse loss"
        _require((y == 1) | (y == negative), y, f"{name} must hold binary labels, all ±1 or all 0/1", remedy)
    elif rule.formula.classifies:
        _require((y >= 0) & (y <= 1), y, f"{name} must lie between 0 and 1", "for ±1 labels use the logistic loss")


def require_fitting_shape(loss: nn.Module, scores: Tensor, y: Tensor, name: str = "y") -> None:
    """For a loss without a rule. It is tried on two numbers of rows, as one may happen to equal another axis."""
    for rows in {len(y), max(len(y) - 1, 2)} if y.ndim and scores.shape[:1] == y.shape[:1] else ():
        if fault := shape_fault(loss, scores[:rows], y[:rows]):
            shapes = [str(("rows", *t.shape[1:])).replace("'", "") for t in (y, scores)]
            raise ValueError(
                f"{type(loss).__name__} cannot take {name} of shape {shapes[0]} with scores of shape {shapes[1]}: "
                f"{fault}; give {name} the shape that the loss expects, such as {name}[:, None] for one output"
            )


def _require(valid: Tensor, values: Tensor, need: str, remedy: str) -> None:
    if not valid.all():
        valid, values = torch.atleast_1d(valid, values)
        where = tuple((~valid).nonzero()[0].tolist())
        raise ValueError(f"{need}, but row {where[0]} has {values[where].item():g}; {remedy}")
