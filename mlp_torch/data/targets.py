"""Targets as users have them, to and from what a network trains on."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mlp_torch.data.metrics import class_scores
from mlp_torch.data.outliers import FAR_TARGET, far_targets
from mlp_torch.data.scaling import Scaler, clipped
from mlp_torch.data.tensors import as_tensor, require_finite
from mlp_torch.text import number_text

FEW_VALUES = 20
MOST_CLASSES = 10_000
SHORT_LABEL = 40  # characters


def label_array(labels: Sequence[Any]) -> np.ndarray:
    """NumPy gives every cell of text the room of the longest, so long labels are held as Python's own strings."""
    return np.array(labels, object if any(isinstance(v, str) and len(v) > SHORT_LABEL for v in labels) else None)


def columns_of(y: np.ndarray) -> np.ndarray:
    """y as (rows, targets), with bytes as text and no value missing."""
    if y.ndim not in (1, 2) or y.size == 0:
        raise ValueError(f"y must have the shape (rows,) or (rows, targets), got {y.shape}")
    if y.dtype.kind in "SO":
        y = np.char.decode(y) if y.dtype.kind == "S" else label_array(list(map(str, y.flat))).reshape(y.shape)
    elif y.dtype.kind != "U":
        require_finite("y", as_tensor("y", y))
    return y.reshape(len(y), -1)


def guess_task(y: np.ndarray) -> tuple[str, str]:
    """The task that these targets suggest, and what they are, in words."""
    if y.dtype.kind not in "iuf":
        return "classification", "holds labels"
    values = [np.unique(column) for column in y.T]
    if all(len(distinct) <= 2 for distinct in values):
        return "classification", "has two values"
    if y.dtype.kind == "f":
        return "regression", "holds floats"
    # Class numbers are few, or else run from 0 or 1 without a gap and come up again and again.
    numbered = all(v[0] in (0, 1) and int(v[-1]) - int(v[0]) == len(v) - 1 and len(v) <= len(y) / 2 for v in values)
    if numbered or max(map(len, values)) <= min(FEW_VALUES, len(y) / 2):
        return "classification", "holds class numbers"
    return "regression", "holds many different integers"


def class_indices(y: np.ndarray) -> Tensor | None:
    """A number for each row's class, if there is one target or y is one-hot."""
    y = _without_one_hot(y)
    return torch.from_numpy(np.unique(y[:, 0], return_inverse=True)[1]) if y.shape[1] == 1 else None


@dataclass
class Classes:
    """Each target has one score per label, or a single score if it has two labels and `binary` is set."""

    labels: list[list[Any]]  # for each target, sorted
    usual: list[Any]  # each target's most frequent label in the training rows
    binary: bool
    one_hot: bool = False  # y came as a 0/1 column per class, so a label is a column's number
    names: list[str] | None = None  # of a named data set's classes

    task = "classification"

    @classmethod
    def fit(cls, y: np.ndarray, rows: Tensor, binary: bool, names: list[str] | None = None) -> Self:
        plain = _without_one_hot(y)
        labels = [np.unique(column).tolist() for column in plain.T] if plain is y else [list(range(y.shape[1]))]
        for target, values in enumerate(labels):
            which = f"column {target} of y" if len(labels) > 1 else "the target"
            if len(values) < 2:
                raise ValueError(f"{which} is {values[0]!r} in every row, so there is nothing to learn; check the data")
            if len(values) > min(max(FEW_VALUES, len(y) / 2), MOST_CLASSES):
                raise ValueError(f"{which} has {len(values):,} values in {len(y):,} rows: regress on it, or pool them")
        counted = (np.unique(column, return_counts=True) for column in plain[rows.numpy()].T)
        usual = [values.tolist()[counts.argmax()] for values, counts in counted]
        return cls(labels, usual, binary, plain is not y, names)

    @property
    def several(self) -> bool:
        return len(self.labels) > 1

    @property
    def widths(self) -> list[int]:
        return [1 if self.binary and len(labels) == 2 else len(labels) for labels in self.labels]

    @property
    def outputs(self) -> int:
        return sum(self.widths)

    def encode(self, y: np.ndarray) -> Tensor:
        """Class indices (rows,) for one target. For several, a 0/1 label for every score: (rows, outputs)."""
        indices = torch.from_numpy(self._indices(y))
        if not self.several:
            return indices[:, 0]
        hits = [nn.functional.one_hot(i, max(w, 2))[:, -w:] for i, w in zip(indices.T, self.widths, strict=True)]
        return torch.cat(hits, 1)

    def choices(self, scores: Tensor) -> Tensor:
        """Each answer's place among its target's labels: (rows, targets)."""
        return torch.stack([part.argmax(1) for part in self._per_label(scores)], 1)

    def decode(self, scores: Tensor) -> np.ndarray:
        columns = [
            label_array(labels)[chosen]
            for labels, chosen in zip(self.labels, self.choices(scores).T.numpy(), strict=True)
        ]
        return np.stack(columns, 1) if self.several else columns[0]

    def distributions(self, scores: Tensor, link: str) -> list[Tensor]:
        """One-versus-rest probabilities are divided by their sum, which the softmax of their logarithms does."""
        return [(-nn.functional.softplus(-s) if link == "sigmoid" else s).softmax(1) for s in self._per_label(scores)]

    def probabilities(self, scores: Tensor, link: str) -> np.ndarray | list[np.ndarray]:
        found = [each.numpy() for each in self.distributions(scores, link)]
        return found if self.several else found[0]

    def _per_label(self, scores: Tensor) -> list[Tensor]:
        """For each target, a score for each of its labels."""
        return [torch.cat([-s, s], 1) if s.shape[1] == 1 else s for s in scores.split(self.widths, 1)]

    def truth(self, y: np.ndarray) -> np.ndarray:
        """y in the form of predictions: (rows, targets). It may have a few labels that training did not."""
        return self._labels(self._indices(y, strict=False), y)

    def _labels(self, indices: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The labels at these indices, and y's own where it has one that is unknown."""
        y = columns_of(y)
        plain = _without_one_hot(y) if y.shape != indices.shape else y
        known = np.stack([label_array(labels)[i] for labels, i in zip(self.labels, indices.T, strict=True)], 1)
        return known if (indices >= 0).all() else np.where(indices >= 0, known, plain)

    def score(self, outputs: Tensor, y: np.ndarray, link: str | None) -> dict[str, Any]:
        indices = self._indices(_aligned(y, outputs), strict=False)
        truth = self._labels(indices, y)
        if len(unknown := truth[indices < 0]):
            warnings.warn(
                f"{len(unknown):,} labels unseen in training, such as {unknown.tolist()[0]!r:.80}, count as mistakes",
                stacklevel=2,
            )
        right = self.decode(outputs).reshape(truth.shape) == truth
        scores = {
            "accuracy": float(right.mean()),
            "constant_accuracy": float((truth == label_array(self.usual)).mean()),
        }
        if self.several:
            return {"rows": len(y), **scores, "accuracy_by_target": right.mean(0).tolist()}
        probabilities = np.asarray(self.probabilities(outputs, link)) if link else None
        return {"rows": len(y), **scores, **class_scores(indices[:, 0], right[:, 0], probabilities)}

    def describe(self) -> dict[str, Any]:
        return {"task": self.task, **asdict(self)}

    def _indices(self, y: np.ndarray, strict: bool = True) -> np.ndarray:
        """Unless `strict`, an unknown label is −1, as long as few rows have one."""
        y = columns_of(y)
        if not self.several and y.shape[1] == len(self.labels[0]) and self.one_hot:
            y = _without_one_hot(y)
        if y.shape[1] != len(self.labels):
            raise ValueError(f"y must have {len(self.labels)} target(s) per row as in training, got {y.shape[1]}")
        indices = np.empty(y.shape, dtype=np.int64)
        for target, labels in enumerate(self.labels):
            values, inverse = np.unique(y[:, target], return_inverse=True)
            index = {label: i for i, label in enumerate(labels)}
            indices[:, target] = np.array([index.get(value, -1) for value in values.tolist()])[inverse]
            unknown = [value for value in values.tolist() if value not in index]
            if (indices[:, target] < 0).sum() > (0 if strict else max(1, len(y) / 20) - (len(y) == 1)):
                known = ", ".join(f"{label!r:.80}" for label in labels[:12]) + (", …" if len(labels) > 12 else "")
                raise ValueError(
                    f"the target holds the label {unknown[0]!r}, which is not one of the model's ({known}); "
                    "use the same labels as in training, or train on data that has this one"
                )
        return indices


class Numbers(Scaler):
    """Regression targets, standardised for training and given back in their own units."""

    task = "regression"

    @classmethod
    def of(cls, y: np.ndarray, rows: Tensor, name: str, real: Sequence[float]) -> Self:
        """A wild target would ruin the regression, so it is refused or clipped, unless it is among the `real` ones."""
        for column in y.astype(float).T:
            if far := [number_text(value) for value in far_targets(column) if value not in real]:
                raise ValueError(
                    f"the target {name} has the value {far[0]}, over {FAR_TARGET} times as far from its median as its "
                    f"99th percentile is. If that is a mistake, mend it or leave its row out; if it is real, pass "
                    f"--not-na {' '.join(far[:20])}"
                )
        values = as_tensor("y", y)
        numbers = cls.fit(values, rows)
        if numbers.limits is not None:
            wild = y[(values != clipped(values.double(), numbers.limits)).numpy()]
            if np.isin(wild, real).any():
                return cls.fit(values, rows, clip=False)
            warnings.warn(
                f"the target {name} has the value {(cell := number_text(wild[0]))}, far from all the rest, so training "
                f"takes it for a less extreme one; if it is real, pass --not-na {cell}",
                stacklevel=2,
            )
        return numbers

    @property
    def outputs(self) -> int:
        return self.width

    def encode(self, y: np.ndarray) -> Tensor:
        return self.apply_to(torch.from_numpy(self.truth(y)))

    def decode(self, outputs: Tensor) -> np.ndarray:
        return (outputs * self.scale.cpu() + self.mean.cpu()).squeeze(1).numpy()

    def truth(self, y: np.ndarray) -> np.ndarray:
        return self.checked(as_tensor("y", columns_of(y)), "y").double().numpy()

    def score(self, outputs: Tensor, y: np.ndarray, link: str | None = None) -> dict[str, Any]:
        truth = self.truth(_aligned(y, outputs))
        error, constant = self.decode(outputs).reshape(truth.shape) - truth, self.mean.cpu().numpy() - truth
        scores: dict[str, Any] = {"rows": len(y)}
        for prefix, errors in (("", error), ("constant_", constant)):
            scores |= {f"{prefix}rmse": float(np.sqrt((errors**2).mean())), f"{prefix}mae": float(abs(errors).mean())}
        if (variance := truth.var(0)).all():
            scores["r2"] = float(np.mean(1 - (error**2).mean(0) / variance))
        return scores | ({"rmse_by_target": np.sqrt((error**2).mean(0)).tolist()} if self.width > 1 else {})

    def describe(self) -> dict[str, Any]:
        return {"task": self.task, **super().describe()}


def target_coder(description: dict[str, Any]) -> Classes | Numbers:
    """The inverse of `describe`."""
    arguments = dict(description)
    return (Numbers if arguments.pop("task") == Numbers.task else Classes)(**arguments)


def _without_one_hot(y: np.ndarray) -> np.ndarray:
    """One column of class numbers if every row has a single 1 among 0s, and otherwise y itself."""
    if y.shape[1] > 1 and y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1)[:, None]
    return y


def _aligned(y: np.ndarray, predicted: Tensor) -> np.ndarray:
    if y.shape[:1] != predicted.shape[:1]:
        raise ValueError(f"x has {len(predicted):,} rows but y has the shape {y.shape}; give one target per row")
    return y
