"""From a recipe's data to a course that is ready to run, and from there to a predictor and its scores."""

import copy
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from mlp_torch import losses
from mlp_torch.calibration import calibrate, scale_scores
from mlp_torch.cloud_predictor import CloudPredictor
from mlp_torch.data import sources
from mlp_torch.data.clouds.scaling import CloudScaler
from mlp_torch.data.disk import subset
from mlp_torch.data.encoder import Encoder
from mlp_torch.data.examples import Examples
from mlp_torch.data.scaling import Scaler
from mlp_torch.data.split import Split, split_rows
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
RARE = 0.5  # of an even share of the rows; label smoothing would spoil the ranking of a class that is rarer


class Training:
    """Constructing one checks all that can be checked. `table` and `test` may stand in for the recipe's paths."""

    def __init__(self, recipe: Recipe, table: Any = None, test: Any = None, cluster: Cluster = Cluster()) -> None:  # noqa: B008
        self.recipe, self.cluster = recipe, cluster
        self.table: TrainingTable | None = None
        self.device = cluster.device(recipe.device)
        self._factors: dict[tuple[int, int], float] = {}  # that calibrate each member at each of its best epochs
        with torch.device("meta"):  # before any time goes into the data: the least that the network will need
            require_room(MLP([1, *recipe.hidden, 1]), recipe.members, 1, self.device)
        data, test = recipe.data if table is None else table, recipe.test if test is None else test
        sources.require_used(recipe, data, *([] if test is None else [test]), table=recipe.is_table)
        self._read(data)
        self.split = self._split()
        self._fit_encoders()
        self.course = course_for(self._job())
        self.test = self._test_examples(test)

    def predictor(self, first_only: bool = False) -> Predictor:
        """With the best weights so far, of the whole or of its first member."""
        course, model = self.course, self.course.trained(self.course.job.model)
        networks = networks_of(model)
        for member, network in (
            zip(course.survivors, networks, strict=False) if self.calibrated and course.history else ()
        ):
            if (key := (member, int(course.best.epoch[member]))) in self._factors:
                scale_scores(network, self._factors[key])
                continue
            rows, most = (
                course.job.validation[member],
                min(50_000, 2**25 // self.scaler.width, 2**22 // self.targets.outputs),
            )
            x, y = rows.take(rows.index[:: -(-len(rows) // most)])
            self._factors[key] = calibrate(network, tuple(argument.cpu() for argument in x), y.cpu())
        return self._with(networks[0] if first_only else model)

    def scores(self) -> dict[str, dict[str, Any]]:
        """By the rows that they come from. An ensemble is scored whole only on rows that no member trained on."""
        predictor, x, scores = self.predictor(), self.examples.x, {}
        folds = [self.split.validation[member] for member in self.course.survivors]
        if len(folds[0]) and self.split.by == "time":  # only the first member has seen no later rows
            if self.course.survivors[0] == 0:
                scores["validation"] = self.predictor(True).evaluate(subset(x, folds[0]), self.y[folds[0].numpy()])
        elif len(folds[0]) and all(torch.equal(fold, folds[0]) for fold in folds):
            scores["validation"] = predictor.evaluate(subset(x, folds[0]), self.y[folds[0].numpy()])
        elif len(folds[0]):
            members = zip(map(self._with, networks_of(predictor.model)), folds, strict=True)
            outputs = torch.cat([member.outputs(subset(x, fold)) for member, fold in members])
            _, once = np.unique(rows := torch.cat(folds).numpy(), return_index=True)
            scores[OUT_OF_FOLD] = predictor.score(outputs[once], self.y[rows[once]])
        if self.test:
            scores["test"] = predictor.evaluate(self.test.x, self.test.y)
        return scores or ({"training": predictor.evaluate(x, self.y)} if self.recipe.members == 1 else {})

    def illustration(self) -> tuple[Predictor, Examples, str]:
        """A predictor, the most telling rows to show it on, and what those are."""
        if self.test:
            return self.predictor(), self.test, "test"
        held = self.split.validation[first := self.course.survivors[0]]
        whose = f"member {first + 1}'s " if self.recipe.members > 1 else ""
        rows = Examples(subset(self.examples.x, held), self.y[held.numpy()]) if len(held) else self.examples
        return self.predictor(True), rows, whose + ("validation" if len(held) else "training")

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
        if task == "regression" and self.y.dtype.kind in "UO":
            raise ValueError("regression needs numbers, but y holds text; use --task classification")
        if task == "classification" and recipe.not_na and not self.table:
            raise ValueError("--not-na is for a table, or for a regression's target; drop it")
        self.classify, self.guess = task == "classification", "" if asked else guess

    def _split(self) -> Split:
        recipe, examples, column = self.recipe, self.examples, self.table.split if self.table else None
        if examples.held is not None and recipe.validation not in (0, recipe.usual("validation")):
            raise ValueError(f"{recipe.data!r} has a validation folder, so --validation has no use; drop it")
        split = split_rows(
            [examples.x],
            recipe.validation,
            recipe.seed,
            recipe.members,
            class_indices(self.y) if self.classify else None,
            times=column.times if column else None,
            groups=column.groups if column else None,
            held=examples.held,
            clouds=recipe.is_clouds,
        )
        if column and recipe.split_by and not len(split.validation[0]):
            raise ValueError(f"{recipe.split_by!r} has too few different values to hold any out; drop --split-by")
        return split

    def split_text(self) -> str:
        """Which rows are held out for validation, in words."""
        name = repr(self.table.split.name) if self.table and self.table.split else ""
        further = "; further members hold out earlier stretches" if self.recipe.members > 1 else ""
        texts = {
            "rows": "shuffled rows",
            "copies": "shuffled rows, with the copies of a row kept together",
            "groups": f"whole groups of {name} (--split-by rows shuffles instead)",
            "time": f"by time: the latest rows by {name}{further} (--split-by rows shuffles instead)",
            "folder": "the files in the validation folder",
        }
        return texts[self.split.by] if len(self.split.validation[0]) else "none, so the last epoch is kept"

    def _fit_encoders(self) -> None:
        recipe, x, rows = self.recipe, self.examples.x, self.split.trained
        several = self.classify and self.y.shape[1] > 1 and class_indices(self.y) is None
        self.loss = recipe.loss or ("logistic" if several else "cross_entropy" if self.classify else "mse")
        binary = issubclass(losses.TRAINABLE[self.loss], losses.MarginLoss)
        if several and not binary:
            raise ValueError(f"the {self.loss} loss takes one target, but y has {self.y.shape[1]}; use --loss logistic")
        if recipe.class_weight and self.loss != "cross_entropy":
            raise ValueError(f"--class-weight is for classification with the cross_entropy loss, not {self.loss}")
        self.targets: Classes | Numbers
        if self.classify:
            self.targets = Classes.fit(self.y, rows, binary, self.examples.names)
        else:
            self.targets = Numbers.of(self.y, rows, repr(recipe.target or "y"), self._real_targets())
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

    def _real_targets(self) -> list[float]:
        if self.table:
            return self.table.real
        with suppress(ValueError):
            return list(map(float, self.recipe.not_na))
        raise ValueError(f"for arrays, --not-na takes numbers, got {' '.join(self.recipe.not_na)!r}")

    def _job(self) -> Job:
        recipe, y = self.recipe, self.targets.encode(self.y)
        with torch.device("meta"):
            require_room(self._network(), recipe.members, min(recipe.batch_size, len(y)), self.device)
        with isolated(CPU):
            reseed(CPU, recipe.seed, "member", 0)
            model = self._network()
        loss: nn.Module | str = self.loss
        self.smoothing, self.calibrated = 0.0, False
        if self.loss == "cross_entropy":
            counts = y[self.split.trained].bincount(minlength=self.targets.outputs).clamp(min=1)
            smoothing = recipe.smoothing_for(min(map(len, self.split.validation)))
            self.calibrated = smoothing > 0
            self.smoothing = smoothing if counts.min() >= RARE * counts.double().mean() else 0.0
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
        norm = None if recipe.norm == "none" else recipe.norm
        options: dict[str, Any] = {"activation": recipe.activation, "dropout": dropout, "norm": norm}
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
        if source is None and not self.table and sources.has_test_rows(recipe.data):
            source = recipe.data
        if source is None:
            return None
        test = self._with(self.course.job.model).read(source, sources.reading_for(recipe, source, recipe.is_table))
        try:
            self.scaler.checked(test.x)
            self.targets.truth(np.asarray(test.y))
        except ValueError as error:
            raise ValueError(f"the test data does not match: {error}") from error
        return test
