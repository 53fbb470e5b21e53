"""A trained model with its scaling and labels. Loading one needs neither Lightning nor the engine."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlp_torch import checkpoint
from mlp_torch.blueprint import describe_model, restored
from mlp_torch.data import sources
from mlp_torch.data.clouds.scaling import CloudScaler
from mlp_torch.data.disk import stored
from mlp_torch.data.encoder import Encoder
from mlp_torch.data.examples import Examples
from mlp_torch.data.scaling import Scaler
from mlp_torch.data.targets import Classes, Numbers, target_coder
from mlp_torch.export import export
from mlp_torch.losses import TRAINABLE
from mlp_torch.recipe import Reading
from mlp_torch.runtime import arguments, evaluating, rows_at_once


class Predictor(nn.Module):
    """Takes rows as they were before training scaled them. `model` is the bare network.

    Called as a module it returns class scores, or for regression the targets in their own units.
    """

    def __init__(
        self, scaler: Scaler | Encoder | CloudScaler, model: nn.Module, targets: Classes | Numbers, loss: str
    ) -> None:
        super().__init__()
        self.scaler, self.model, self.targets = scaler, model, targets
        self.loss, self.link = loss, TRAINABLE[loss].link  # the name of the loss that it was trained on

    @property
    def classes(self) -> list[Any] | None:
        """The labels, in the order of `predict_proba`'s columns; with several targets, a list for each."""
        if isinstance(self.targets, Numbers):
            return None
        return self.targets.labels if self.targets.several else self.targets.labels[0]

    def forward(self, x: Tensor) -> Tensor:
        outputs = self._outputs(x)
        if isinstance(self.targets, Numbers):  # float64 input keeps the digits that a large target needs
            return self.targets.restore(outputs).to(torch.promote_types(x.dtype, outputs.dtype))
        return outputs

    def predict(self, x: Any) -> np.ndarray:
        """The original labels, or numbers in the targets' units: (rows,) for one target, else (rows, targets)."""
        return self.targets.decode(self.outputs(x))

    def predict_proba(self, x: Any) -> np.ndarray | list[np.ndarray]:
        """(rows, classes) probabilities; with several targets, a list with such an array for each."""
        return self.probabilities(self.outputs(x))

    def evaluate(self, x: Any, y: Any) -> dict[str, Any]:
        """`rows`, then `accuracy` or `rmse` among others, beside those of always giving training's usual answer."""
        return self.score(self.outputs(x), y)

    def read(self, source: Any, reading: Reading, labelled: bool = True) -> Examples:
        """Data of the kind that it was trained on; of a named set, the test split."""
        sources.require_used(reading, source)
        return sources.read(source, True, reading.data_dir, labelled, clouds=False)

    def rows(self, x: Any) -> Any:
        """x as a tensor, or as `DiskRows`, checked and still unscaled."""
        return self.scaler.checked(x if isinstance(x, Tensor) and x.shape[:1] == (0,) else stored("x", x))

    def inputs(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The network's arguments for those rows."""
        weight = next(self.model.parameters())
        scaled, *others = arguments(self.scaler(rows.to(weight.device)))
        return scaled.to(weight.dtype), *others

    def probabilities(self, outputs: Tensor) -> np.ndarray | list[np.ndarray]:
        if isinstance(self.targets, Numbers) or self.link is None:
            raise ValueError("only a classifier trained on the cross_entropy or logistic loss has probabilities")
        return self.targets.probabilities(outputs, self.link)

    def score(self, outputs: Tensor, y: Any) -> dict[str, Any]:
        return self.targets.score(outputs, np.asarray(y.cpu() if isinstance(y, Tensor) else y), self.link)

    def content(self) -> dict[str, Any]:
        """What a checkpoint holds of this predictor."""
        weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise ValueError("the model holds weights that are not finite, so it is not saved; train it again")
        if (blueprint := describe_model(self.model)) is None:
            raise ValueError("the model's layers were changed, so `load` could not rebuild it; save its state_dict")
        coders = {"features": self.scaler.describe(), "targets": self.targets.describe()}
        return {"model": blueprint, "weights": weights, "loss": self.loss, **coders}

    def save(self, path: str | os.PathLike[str]) -> None:
        checkpoint.write(self.content(), path)

    def export(self, path: str | os.PathLike[str], dtype: str | None = None) -> None:
        """As an ONNX graph (.onnx) or a plain `state_dict` (.pt), with a JSON file beside it on how to use it."""
        export(self, path, dtype)

    def example(self, rows: int) -> Tensor:
        """So many ordinary rows of input."""
        return self.scaler.example().expand(rows, *self.scaler.example().shape).clone()

    def try_out(self) -> None:
        """Raise unless the parts fit together."""
        outputs = self.outputs(self.example(1))
        self.score(outputs, self.targets.decode(outputs))

    def _outputs(self, x: Tensor) -> Tensor:
        return self.model(*self.inputs(x))

    @torch.no_grad()
    def outputs(self, x: Any) -> Tensor:
        """The network's, for all of x, on the CPU."""
        rows, device = self.rows(x), next(self.model.parameters()).device
        size = rows_at_once(self.inputs(rows[:1])[0].shape, device)
        with evaluating(self.model):
            outputs = torch.cat([self._outputs(part).cpu() for part in rows.split(size)])
        if len(bad := (~outputs.isfinite()).any(1).nonzero()):
            raise ValueError(f"row {int(bad[0])} of x is so far from the training data that the model overflows on it")
        return outputs


def load(path: str | os.PathLike[str]) -> Predictor:
    """The predictor in a run's model.ckpt, on the CPU and in evaluation mode."""
    content = checkpoint.read(path)
    if "hyper_parameters" in content:
        raise ValueError(f"{str(path)!r} was saved by a Lightning Trainer; open it with MLPModule.load_from_checkpoint")
    with checkpoint.incomplete(path):
        predictor = _predictor(content, restored(content["model"], content["weights"])).eval()
        if not all(tensor.isfinite().all() for tensor in predictor.state_dict().values()):
            raise ValueError("it holds numbers that are not finite")
        predictor.try_out()
    return predictor


def _predictor(content: dict[str, Any], model: nn.Module) -> Predictor:
    rest = (model, target_coder(content["targets"]), content["loss"])
    if "table" in content:
        from mlp_torch.table_predictor import Schema, TablePredictor  # only tables wait for pyarrow

        return TablePredictor(Encoder(**content["features"]), *rest, Schema.of(content["table"]))
    if "points" in content["features"]:
        from mlp_torch.cloud_predictor import CloudPredictor

        return CloudPredictor(CloudScaler(**content["features"]), *rest)
    return Predictor(Scaler(**content["features"]), *rest)
