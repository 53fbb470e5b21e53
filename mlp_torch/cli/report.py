"""Scores and labelled lines as text."""

import math
from typing import Any

from mlp_torch.text import printable_lines


def lines(rows: dict[str, str]) -> str:
    return "\n".join(
        f"{label:<12}" + printable_lines(text).replace("\n", "\n" + " " * 12) for label, text in rows.items()
    )


def score_text(scores: dict[str, Any]) -> str:
    """The main score beside a constant predictor's.

    >>> score_text({"rows": 2000, "accuracy": 0.9, "constant_accuracy": 0.5})
    'accuracy 90.00% on 2,000 rows (always the most frequent class: 50.00%)'
    """
    if "accuracy" in scores:
        name, style, constant = "accuracy", ".2%", "the most frequent class"
    else:
        name, style, constant = "rmse", ".4g", "the mean"
    text = f"{name} {scores[name]:{style}} on {scores['rows']:,} rows"
    text += f" (always {constant}: {scores[f'constant_{name}']:{style}})"
    if each := scores.get(f"{name}_by_target"):
        text += "; by target: " + ", ".join(f"{value:{style}}" for value in each)
    return text


def beats_constant(scores: dict[str, Any]) -> bool:
    """An accuracy must do so by more than chance would, which is two standard errors."""
    if "accuracy" in scores:
        constant = scores["constant_accuracy"]
        chance = 2 * math.sqrt(constant * (1 - constant) / scores["rows"])
        return constant < scores["accuracy"] >= min(1.0, constant + chance)
    return scores["rmse"] < scores["constant_rmse"]
