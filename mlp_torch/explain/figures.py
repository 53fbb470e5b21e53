"""Whole pictures, made of the plots and saved without a window system."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from mlp_torch.activations import ACTIVATIONS
from mlp_torch.checkpoint import replacing
from mlp_torch.cloud_predictor import CloudPredictor
from mlp_torch.data.examples import Examples
from mlp_torch.data.targets import Classes
from mlp_torch.explain import plots
from mlp_torch.ownership import PICTURE_MARK
from mlp_torch.predictor import Predictor
from mlp_torch.recipe import Reading
from mlp_torch.text import printable

FORMATS = ("png", "svg", "pdf")


@contextmanager
def picture(
    path: str | os.PathLike[str], rows: int = 1, columns: int = 1, size: float = 5.5, **kind_of_axes: Any
) -> Iterator[list[Any]]:
    """Axes to draw on, saved to `path` afterwards."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise ValueError(f"a plot is saved as .png, .svg or .pdf, got {str(path)!r}")
    figure = Figure((size * columns, 0.85 * size * rows), layout="constrained")
    yield list(figure.subplots(rows, columns, squeeze=False, subplot_kw=kind_of_axes).flat)
    with warnings.catch_warnings(), replacing(path, "wb") as file:
        warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each character of a label that the font lacks
        figure.savefig(file, format=kind, dpi=130, metadata={"Creator": PICTURE_MARK})


def activations(path: str | os.PathLike[str]) -> None:
    with picture(path, 2, -(-len(ACTIVATIONS) // 2), size=3.2) as axes:
        for name, ax in zip(ACTIVATIONS, axes, strict=False):
            plots.activation(name, ax)
        for ax in axes[len(ACTIVATIONS) :]:
            ax.remove()


def cloud(path: str | os.PathLike[str], predictor: Predictor, source: str, reading: Reading, row: int) -> None:
    """One of the source's clouds, with its critical points and the predictor's answer."""
    if not isinstance(predictor, CloudPredictor):
        raise ValueError("only a PointNet has critical points; train one on point clouds, such as shapes")
    examples = predictor.read(source, reading, labelled=False)
    if not 0 <= row < len(examples.x):
        raise ValueError(f"--row must be from 0 to {len(examples.x) - 1}, as the data has that many clouds, got {row}")
    x, names = examples.x[row : row + 1], getattr(predictor.targets, "names", None)
    answer = predictor.predict(x)[0]
    with picture(path, size=6.5, projection="3d") as (ax,):
        plots.cloud(*predictor.critical_points(x)[0], ax)
        name = examples.files[row] if examples.files else f"Cloud {row}"
        ax.set_title(printable(f"{name}: predicted {names[answer] if names else answer}"), parse_math=False)


def answers(predictor: Predictor, examples: Examples, ax: Any) -> None:
    """The confusion matrix, or for regression the predictions against the truth. Of several targets, the first."""
    predicted = predictor.predict(examples.x)
    truth, predicted = truth_of(predictor, examples), predicted.reshape(len(predicted), -1)
    if isinstance(predictor.targets, Classes):
        plots.confusion(truth[:, 0], predicted[:, 0], ax, predictor.targets.names)
    else:
        plots.predictions(truth[:, 0], predicted[:, 0], ax)
    if truth.shape[1] > 1:
        ax.set_title(f"Target 1 of {truth.shape[1]}: {ax.get_title()}")


def truth_of(predictor: Predictor, examples: Examples) -> np.ndarray:
    """The targets as the predictor would give them: (rows, targets)."""
    return predictor.targets.truth(np.asarray(examples.y))


def results(path: Path, history: list[dict[str, float]], predictor: Predictor, examples: Examples, rows: str) -> None:
    """A run's curves and its answers on those `rows`, with the decision boundary where there is one to draw."""
    targets = predictor.targets
    plane = isinstance(targets, Classes) and not targets.several and predictor.scaler.shape == (2,)
    plane = (
        plane
        and isinstance(examples.x, Tensor)
        and bool(examples.x.isfinite().all())
        and not getattr(predictor.scaler, "has_codes", False)
    )
    with picture(path, columns=3 if plane else 2) as axes:
        plots.curves(history, axes[0])
        answers(predictor, examples, axes[1])
        axes[1].set_title(f"{axes[1].get_title()}\n({rows})")
        if plane:
            plots.boundary(predictor, examples.x.reshape(-1, 2), truth_of(predictor, examples), axes[2])
