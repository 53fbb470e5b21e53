"""A predictor that reads tables as its training table was read."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlp_torch.data.encoder import Encoder
from mlp_torch.data.examples import Examples
from mlp_torch.data.tables.schema import Schema
from mlp_torch.data.tables.table import Table
from mlp_torch.data.targets import Classes, Numbers
from mlp_torch.predictor import Predictor
from mlp_torch.recipe import Reading


class TablePredictor(Predictor):
    """Takes a DataFrame or a table's path, and the options of `recipe.Reading` by name.

    A file's malformed row keeps its place, with None or NaN for an answer.
    """

    def __init__(
        self, encoder: Encoder, model: nn.Module, targets: Classes | Numbers, loss: str, schema: Schema
    ) -> None:
        super().__init__(encoder, model, targets, loss)
        self.schema = schema

    def read(self, source: Any, reading: Reading, labelled: bool = True) -> Examples:
        return self.schema.examples(source, reading)

    def chunks(self, source: Any, reading: Reading) -> Iterator[tuple[Table, Tensor]]:
        """Each chunk of the table's rows, with the network's outputs for them."""
        return ((table, self.outputs(x)) for table, x in self.schema.chunks(source, reading))

    def predict(self, x: Any, **reading: Any) -> np.ndarray:
        if isinstance(x, Tensor):  # features that have been read already
            return super().predict(x)
        return np.concatenate(
            [table.aligned(self.targets.decode(s)) for table, s in self.chunks(x, Reading(**reading))]
        )

    def predict_proba(self, x: Any, **reading: Any) -> np.ndarray:
        chunks = self.chunks(x, Reading(**reading))
        return np.concatenate([table.aligned(np.asarray(self.probabilities(scores))) for table, scores in chunks])

    def evaluate(self, x: Any, y: Any = None, **reading: Any) -> dict[str, Any]:
        """On a table that has the target column, or on a DataFrame and its targets."""
        if y is None:
            examples = self.read(x, Reading(**reading))
            x, y = examples.x, examples.y
        elif not isinstance(x, Tensor):
            x = torch.cat([features for _, features in self.schema.chunks(x, Reading(**reading))])
        return super().evaluate(x, y)

    def try_out(self) -> None:
        super().try_out()
        target, labels = self.schema.target, self.classes or []
        levels = len(target.column.levels) if target.column.kind == "category" else len(target.labels)
        if self.scaler.shape != (sum(column.width for column in self.schema.columns),):
            raise ValueError("the table's columns are not the encoder's")
        if not set(labels) <= set(target.labels) or levels != len(target.labels):
            raise ValueError("the table's labels are not the model's")

    def content(self) -> dict[str, Any]:
        return super().content() | {"table": self.schema.describe()}
