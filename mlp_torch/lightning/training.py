"""From a recipe's data to a course that is ready to run, and from there to a predictor and its scores."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from mlp_torch import losses
from mlp_torch.calibration import calibrate
from mlp_torch.cloud_predictor import CloudPredictor
from mlp_torch.data import sources
from mlp_torch.data.clouds.scaling import CloudScaler
from mlp_torch.data.disk import subset
from mlp_torch.data.encoder import Encoder
from mlp_torch.data.examples import Examples
from mlp_torch.data.scaling import Scaler
from mlp_torch.data.split import Split, hold_out, hold_out_latest
from mlp_torch.data.targets import Classes, Numbers, class_indices, columns_of, guess_task
from mlp_torch.engine.job import Job
from mlp_torch.engine.members import require_room
from mlp_torch.ensemble import networks_of
from mlp_torch.lightning.cluster import Cluster
from mlp_torch.lightning.trainer import course_for
from mlp_torch.memory import CPU, fits_whole
from mlp_torch.mlp import MLP
from mlp_torch.pointnet import PointNet
from mlp_torch.predictor import Predictor
from mlp_torch.recipe import CLASSIFIER_DROPOUT, POINTS, Recipe
from mlp_torch.runtime import isolated, reseed

if TYPE_CHECKING:
    from mlp_torch.data.tables.learning import TrainingTable

OUT_OF_FOLD = "one member, out of fold"


class Training:
    """Constructing one checks all that can be checked. `table` and `test` may stand in for the recipe's paths."""

    def __init__(self, recipe: Recipe, table: Any = None, test: Any = None, cluster: Cluster = Cluster()) -> None:  # noqa: B008
        self.recipe, self.cluster = recipe, cluster
        self.table: TrainingTable | None = None
        self.device = cluster.device(recipe.device)
        self._read(recipe.data if table is None else table)
        self.split = self._split()
        self._fit_encoders()
        self.course = course_for(self._job())
        self.test = self._test_examples(test)

    def predictor(self, member: int | None = None) -> Predictor:
        """With the best weights so far, of the whole or of one member."""
        model = self.course.trained(self.course.job.model)
        networks = networks_of(model)
        if self.smoothing and self.course.history:
            for n in range(len(networks)) if member is None else [member]:
                rows = self.course.job.validation[n]
                x, y = rows.take(rows.index[: min(50_000, 2**25 // (self.targets.outputs + self.scaler.width))])
                calibrate(networks[n], tuple(argument.cpu() for argument in x), y.cpu())
        return self._with(model if member is None else networks[member])

    def scores(self) -> dict[str, dict[str, Any]]:
        """By the rows that they come from. An ensemble is scored whole only on rows that no member trained on."""
        predictor, x, folds, scores = self.predictor(), self.examples.x, self.split.validation, {}
        if len(folds[0]) and all(torch.equal(fold, folds[0]) for fold in folds):
            scores["validation"] = predictor.evaluate(subset(x, folds[0]), self.y[folds[0].numpy()])
        elif len(folds[0]):
            members = zip(map(self._with, networks_of(predictor.model)), folds, strict=True)
            outputs = torch.cat([member.outputs(subset(x, fold)) for member, fold in members])
            _, once = np.unique(rows := torch.cat(folds).numpy(), return_index=True)
            scores[OUT_OF_FOLD] = predictor.score(outputs[once], self.y[rows[once]])
        if self.test:
            scores["test"] = predictor.evaluate(self.test.x, self.test.y)
        return scores or ({"training": predictor.evaluate(x, self.y)} if len(folds) == 1 else {})

    def illustration(self) -> tuple[Predictor, Examples, str]:
        """A predictor, the most telling rows to show it on, and what those are."""
        if self.test:
            return self.predictor(), self.test, "test"
        held, whose = self.split.validation[0], "member 1's " if self.recipe.members > 1 else ""
        rows = Examples(subset(self.examples.x, held), self.y[held.numpy()]) if len(held) else self.examples
        return self.predictor(0), rows, whose + ("validation" if len(held) else "training")

    def _read(self, source: Any) -> None:
        """Also settles the task: the one asked for, else the loss's, else the targets', as `guess` then explains."""
        recipe = self.recipe
        implied = recipe.loss and ("classification" if losses.trainable(recipe.loss).classifies else "regression")
        if recipe.task and implied and recipe.task != implied:
            raise ValueError(f"the {recipe.loss} loss is for {implied}, not {recipe.task}; drop --loss or --task")
        asked = recipe.task or implied or None
        if recipe.is_table:
            from mlp_torch.data.tables.learning import TrainingTable  # only tables wait for pyarrow

            self.table = table = TrainingTable(source, recipe, asked)
            self.examples, self.y = table.examples, columns_of(np.asarray(table.examples.y))
            task, guess = "classification" if table.schema.target.labels else "regression", table.guess
        else:
            clouds = recipe.is_clouds if recipe.model else None
            self.examples = sources.read(source, False, recipe.data_dir, True, clouds, recipe.points or POINTS)
            self.recipe = recipe.for_clouds() if self.examples.clouds else recipe
            self.y = columns_of(np.asarray(self.examples.y))
            task, guess = (asked, "") if asked else guess_task(self.y)
        if task == "regression" and self.y.dtype.kind == "U":
            raise ValueError("regression needs numbers, but y holds text; use --task classification")
        self.classify, self.guess = task == "classification", "" if asked else guess

    def _split(self) -> Split:
        recipe, table = self.recipe, self.table
        if table and table.times is not None:
            split = hold_out_latest(table.times, recipe.validation, recipe.members)
        else:
            classes, groups = class_indices(self.y) if self.classify else None, table.groups if table else None
            split = hold_out(len(self.y), recipe.validation, recipe.seed, classes, recipe.members, groups)
        if recipe.split_by and recipe.validation and not len(split.validation[0]):
            raise ValueError(f"{recipe.split_by!r} has too few different values to hold any out; drop --split-by")
        return split

    def _fit_encoders(self) -> None:
        recipe, x, rows = self.recipe, self.examples.x, self.split.trained
        several = self.classify and self.y.shape[1] > 1 and class_indices(self.y) is None
        self.loss = recipe.loss or ("logistic" if several else "cross_entropy" if self.classify else "mse")
        binary = issubclass(losses.TRAINABLE[self.loss], losses.MarginLoss)
        if several and not binary:
            raise ValueError(f"the {self.loss} loss takes one target, but y has {self.y.shape[1]}; use --loss logistic")
        if recipe.class_weight and self.loss != "cross_entropy":
            raise ValueError(f"--class-weight is for classification with the cross_entropy loss, not {self.loss}")
        self.targets = (
            Classes.fit(self.y, rows, binary, self.examples.names) if self.classify else Numbers.of(self.y, rows)
        )
        self.scaler: Scaler | Encoder | CloudScaler
        if self.table:
            self.table.pool_rare_levels(rows.numpy())
            self.scaler = Encoder.fit(
                x, rows, [c.kind == "category" for c in self.table.schema.columns for _ in range(c.width)]
            )
        elif recipe.is_clouds:
            self.scaler = CloudScaler.fit(x, rows, recipe.points)
        else:
            self.scaler = Scaler.fit(x, rows, together=self.examples.image)

    def _job(self) -> Job:
        recipe, y = self.recipe, self.targets.encode(self.y)
        with torch.device("meta"):
            require_room(self._network(), recipe.members, min(recipe.batch_size, len(y)), self.device)
        with isolated(CPU):
            reseed(CPU, recipe.seed, "member", 0)
            model = self._network()
        loss: nn.Module | str = self.loss
        self.smoothing = 0.0
        if self.loss == "cross_entropy":
            counts = y[self.split.trained].bincount(minlength=self.targets.outputs).clamp(min=1)
            self.smoothing = recipe.smoothing_for(min(map(len, self.split.validation)))
            loss = losses.CrossEntropyLoss(
                counts.double().mean() / counts if recipe.class_weight else None, self.smoothing
            )
        x, settings = self.examples.x, copy.copy(recipe)
        size = 4 * len(x) * self.scaler.width * (x.shape[1] if recipe.is_clouds else 1)
        settings.device, settings.stream = (
            str(self.device),
            recipe.stream or not (fits_whole(size, self.device) and fits_whole(size, CPU)),
        )
        if settings.stream:
            return Job(model, x, y, loss, self.split, settings, copy.deepcopy(self.scaler).to(self.device))
        return Job(model, self.scaler.apply_to(x), y, loss, self.split, settings)

    def _network(self) -> nn.Module:
        recipe, inputs, head = self.recipe, self.scaler.width, [*self.recipe.hidden, self.targets.outputs]
        dropout = (CLASSIFIER_DROPOUT if self.classify else 0.0) if recipe.dropout is None else recipe.dropout
        options: dict[str, Any] = {
            "activation": recipe.activation,
            "dropout": dropout,
            "norm": None if recipe.norm == "none" else recipe.norm,
        }
        if not isinstance(self.scaler, CloudScaler):
            return MLP([inputs, *head], **options)
        options |= {"rotate": recipe.rotate, "jitter": recipe.jitter, "normals": self.scaler.normals}
        return PointNet([inputs, *recipe.point_hidden], [recipe.point_hidden[-1], *head], **options)

    def _with(self, model: nn.Module) -> Predictor:
        if self.table and isinstance(self.scaler, Encoder):
            from mlp_torch.table_predictor import TablePredictor

            return TablePredictor(self.scaler, model, self.targets, self.loss, self.table.schema).eval()
        return (CloudPredictor if self.recipe.is_clouds else Predictor)(
            self.scaler, model, self.targets, self.loss
        ).eval()

    def _test_examples(self, source: Any) -> Examples | None:
        """Read and checked now, so that a fault in them does not surface only after training."""
        recipe = self.recipe
        if source is None:
            source = recipe.test or (recipe.data if not self.table and sources.has_test_rows(recipe.data) else None)
        if source is None:
            return None
        test = self._with(self.course.job.model).read(source, recipe)
        try:
            self.scaler.checked(test.x)
            self.targets.truth(np.asarray(test.y))
        except ValueError as error:
            raise ValueError(f"the test data does not match: {error}") from error
        return test
