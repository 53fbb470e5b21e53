"""Plots. Each function draws on the matplotlib axis that it is given, or on a new one, and returns it."""

import csv
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from torch import nn

from mlp_torch.activations import ACTIVATIONS, activation_of
from mlp_torch.checks import one_of
from mlp_torch.data.tensors import as_tensor, require_finite
from mlp_torch.losses import LOSSES, MarginLoss
from mlp_torch.predictor import Predictor
from mlp_torch.runtime import evaluating
from mlp_torch.text import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#b8ad1e", "#332288", "#661100")
GRID = 300
MOST_POINTS = 3000
MOST_NUMBERED, MOST_NAMED, MOST_CELLS = 15, 40, 500  # classes in a confusion matrix


def losses(ax: Axes | None = None) -> Axes:
    """The five classification losses against the margin."""
    ax, margin = _axis(ax), torch.linspace(-2, 3, 1001, dtype=torch.float64)
    curves = {name: kind for name, kind in LOSSES.items() if issubclass(kind, MarginLoss)}
    for (name, kind), colour in zip(curves.items(), COLOURS, strict=False):
        values = kind(reduction="none")(margin, torch.ones_like(margin))
        if name == "zero_one":
            ax.plot(margin, values, label="0-1", color="0.3", linewidth=3, zorder=1)
        else:
            ax.plot(margin, values, label=name, color=colour, linestyle="--" if name == "perceptron" else "-")
    ax.set(xlabel="margin m = y·s (positive is right)", ylabel="loss", ylim=(-0.1, 3.1), title="Classification losses")
    return _finished(ax)


def activation(name: str, ax: Axes | None = None) -> Axes:
    """An activation with its hand-derived derivative."""
    kind = ACTIVATIONS[name := one_of("activation", name, ACTIVATIONS)]
    _, option = activation_of(kind.module())
    ax, z = _axis(ax), torch.linspace(-3, 3, 1201, dtype=torch.float64)
    ax.plot(z, kind.value(z, *option), label="a", color=COLOURS[0])
    ax.plot(z, kind.backward(z, torch.ones_like(z), *option), label="∂a/∂z", color=COLOURS[1], linestyle="--")
    ax.set(xlabel="z", title=f"{name}\n{kind.forward_text}")
    return _finished(ax)


def curves(history: Sequence[Mapping[str, float]] | str | os.PathLike[str], ax: Axes | None = None) -> Axes:
    """The training and validation loss by epoch, from `fit`'s history, a run's folder or its metrics.csv."""
    epochs = _read_history(Path(history)) if isinstance(history, str | os.PathLike) else history
    if not epochs:
        raise ValueError("the history has no epoch to plot")
    ax, numbers = _axis(ax), [epoch["epoch"] for epoch in epochs]
    series = {key: [epoch[key] for epoch in epochs] for key in ("train_loss", "val_loss") if key in epochs[0]}
    for values, label, colour in zip(series.values(), ("training", "validation"), COLOURS, strict=False):
        ax.plot(numbers, values, label=label, color=colour, marker="o" if len(epochs) < 10 else None)
    if "val_score" in epochs[0]:
        best = min(reversed(epochs), key=lambda epoch: epoch["val_score"])["epoch"]
        ax.axvline(best, color="0.4", linestyle=":", label=f"best validation score (epoch {best:g})")
    low, high = min(map(min, series.values())), max(map(max, series.values()))
    ax.set(xlabel="epoch", ylabel="loss", title="Loss by epoch", yscale="log" if 0 < 20 * low < high else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _finished(ax)


def boundary(model: nn.Module, x: Any, y: Any, ax: Axes | None = None) -> Axes:
    """The class that a two-feature model gives each point of the plane, under the examples.

    `model` is what `load` returns, or any module that gives one score per class or a single binary score.
    """
    points, labels = require_finite("x", as_tensor("x", x)).cpu().double().numpy(), _labels(y)
    if points.shape[1:] != (2,):
        raise ValueError(f"a decision boundary needs two features per row, got x of {points.shape}; plot the confusion")
    _require_as_many(points, labels)
    low, high = points.min(0), points.max(0)
    room = 0.08 * np.where(high > low, high - low, 1)
    across, up = np.linspace(low - room, high + room, GRID).T
    answers = _classify(model, np.stack(np.meshgrid(across, up), -1).reshape(-1, 2), labels)
    classes, index = np.unique(np.concatenate([labels, answers]), return_inverse=True)
    colours = [COLOURS[n % len(COLOURS)] for n in range(len(classes))]
    ax, extent = _axis(ax), (across[0], across[-1], up[0], up[-1])
    regions, shades = index[len(labels) :].reshape(GRID, GRID), ListedColormap(colours)
    ax.imshow(
        regions,
        shades,
        vmin=-0.5,
        vmax=len(classes) - 0.5,
        alpha=0.25,
        aspect="auto",
        origin="lower",
        extent=extent,
        interpolation="nearest",
    )
    shown = _some(len(points))
    ax.scatter(
        points[shown, 0],
        points[shown, 1],
        c=[colours[n] for n in index[shown]],
        s=14,
        edgecolors="white",
        linewidths=0.3,
    )
    columns = getattr(getattr(model, "schema", None), "columns", ())  # of a table
    names = [_short(column.name) for column in columns] or ["feature 1", "feature 2"]
    ax.set_xlabel(names[0], parse_math=False), ax.set_ylabel(names[-1], parse_math=False)
    ax.set_title("Decision boundary")
    if len(classes) <= len(COLOURS):
        marks = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours]
        legend = ax.legend(marks, ["class"] * len(marks), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text, label in zip(legend.get_texts(), classes, strict=True):
            text.set(text=_short(label), parse_math=False)
    return ax


def confusion(y: Any, predicted: Any, ax: Axes | None = None, names: Sequence[str] | None = None) -> Axes:
    """How often each true class gets each answer. `names` may name the classes 0, 1, 2…"""
    truth, answers = _labels(y), _labels(predicted)
    _require_as_many(answers, truth)
    classes, index = np.unique(np.concatenate([truth, answers]), return_inverse=True)
    pooled = -(-len(classes) // MOST_CELLS)  # with more classes than pixels, neighbours share a cell
    classes, index = classes[::pooled], index // pooled
    counts = np.zeros((len(classes), len(classes)), dtype=int)
    np.add.at(counts, (index[: len(truth)], index[len(truth) :]), 1)
    ax, shares = _axis(ax), counts / counts.sum(1, keepdims=True).clip(min=1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ax.set(xlabel="predicted", ylabel="true", title=f"Accuracy {np.mean(truth == answers):.2%} on {len(truth):,} rows")
    ticks = range(0, len(classes), -(-len(classes) // MOST_NAMED))
    texts = [_short(names[int(classes[n])] if names else classes[n]) for n in ticks]
    style: dict[str, Any] = {"parse_math": False, "fontsize": 9 if len(ticks) <= MOST_NUMBERED else 6}
    turned = max(map(len, texts)) * len(ticks) > 40
    ax.set_xticks(ticks, texts, rotation=90 if turned else 0, **style)
    ax.set_yticks(ticks, texts, **style)
    size = min(10, 330 / (len(classes) * (1 + len(str(counts.max())))))
    for row, column in np.argwhere(counts) if len(classes) <= MOST_NUMBERED else ():
        colour = "white" if shares[row, column] > 0.6 else "black"
        ax.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=size)
    return ax


def predictions(y: Any, predicted: Any, ax: Axes | None = None) -> Axes:
    """One regression target's predictions against its true values."""
    truth, answers = _labels(y).astype(float), _labels(predicted).astype(float)
    _require_as_many(answers, truth)
    ax, shown, ends = _axis(ax), _some(len(truth)), [truth.min(), truth.max()]
    ax.scatter(truth[shown], answers[shown], s=10, alpha=0.5, color=COLOURS[0], linewidths=0)
    ax.plot(ends, ends, color="0.4", linestyle=":", label="exact")
    rmse = np.sqrt(np.mean((truth - answers) ** 2))
    ax.set(xlabel="true", ylabel="predicted", title=f"RMSE {rmse:.4g} on {len(truth):,} rows")
    return _finished(ax)


def cloud(points: Any, critical: Any, ax: Any = None) -> Axes:
    """One cloud, (points, channels), with those marked in `critical` picked out. The axis must be a 3D one."""
    place, marked = as_tensor("points", points).cpu().double().numpy(), _labels(critical).astype(bool)
    if place.ndim != 2:
        raise ValueError(f"points must be one cloud, of shape (points, channels), got {place.shape}; pass points[0]")
    _require_as_many(place, marked)
    place = np.pad(place[:, :3], ((0, 0), (0, max(0, 3 - place.shape[1]))))
    ax, others = _axis(ax, projection="3d"), ~marked & np.isfinite(place).all(1)
    faint = {"s": 6 if others.sum() > 500 else 12, "alpha": 0.45, "linewidths": 0, "depthshade": False}
    ax.scatter(*place[others].T, color=COLOURS[0], label=f"{others.sum():,} others", **faint)
    ax.scatter(*place[marked].T, s=20, color=COLOURS[1], depthshade=False, label=f"{marked.sum():,} critical points")
    ax.set(xlabel="x", ylabel="y", zlabel="z", title="Critical points")
    low, high = place[others | marked].min(0), place[others | marked].max(0)
    reach = (high - low).max() / 2 or 1.0  # the same along each axis, so that the shape is not stretched
    for axis, middle in zip("xyz", (low + high) / 2, strict=True):
        ax.set(**{f"{axis}lim": (middle - reach, middle + reach)})
    ax.set_box_aspect((1, 1, 1), zoom=0.88)
    ax.locator_params(nbins=4)
    ax.legend(loc="upper left")
    return ax


def _axis(ax: Axes | None, **kind: Any) -> Any:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # only here, as it picks a window system

    return pyplot.subplots(layout="constrained", subplot_kw=kind)[1]


def _finished(ax: Axes) -> Axes:
    ax.grid(alpha=0.25)
    ax.legend()
    return ax


def _labels(values: Any) -> np.ndarray:
    array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    if array.ndim == 0 or not 0 < array.size == len(array):
        raise ValueError(f"this plot shows one target per row, got shape {array.shape}; pick one column")
    return array.reshape(-1)


def _require_as_many(rows: np.ndarray, labels: np.ndarray) -> None:
    if len(rows) != len(labels):
        raise ValueError(f"there are {len(rows):,} rows but {len(labels):,} targets; give one target per row")


def _some(rows: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[:MOST_POINTS]


def _short(label: object) -> str:
    text = printable(" ".join(str(label).split()))
    return text if len(text) <= 20 else f"{text[:11]}…{text[-8:]}"


@torch.no_grad()
def _classify(model: nn.Module, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if isinstance(model, Predictor):
        if model.classes is None:
            raise ValueError("a regression model has no decision boundary; plot its predictions")
        return _labels(model.predict(torch.from_numpy(points)))
    with evaluating(model):
        scores = model(torch.from_numpy(points).to(next(model.parameters()))).reshape(len(points), -1).cpu()
    if scores.shape[1] > 1:
        return scores.argmax(1).numpy()
    return np.where(scores[:, 0] > 0, 1, -1 if (labels == -1).any() else 0).astype(labels.dtype)


def _read_history(path: Path) -> list[dict[str, float]]:
    file = path / "metrics.csv" if path.is_dir() else path.with_name("metrics.csv") if path.suffix == ".ckpt" else path
    if not file.is_file():
        raise FileNotFoundError(f"there is no {str(file)!r}; give the folder of a run")
    try:
        with open(file, newline="", encoding="utf-8-sig") as text:
            rows = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(text)]
    except (TypeError, ValueError, csv.Error):
        rows = []
    if not rows or not {"epoch", "train_loss"} <= rows[0].keys():
        raise ValueError(f"{str(file)!r} is not the table that `train` wrote; give an unchanged metrics.csv")
    return rows
