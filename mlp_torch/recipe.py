"""Everything that decides a run's result, as its config.yaml records it. This file does not import torch."""

import ast
from dataclasses import dataclass, fields, replace
from importlib.resources import files
from typing import Any, Self

from mlp_torch.checks import number, one_of, whole
from mlp_torch.settings import USUAL_EPOCHS, Settings, option


def _names_in(file: str, table: str) -> tuple[str, ...]:
    """The keys of one of our tables, read from its source: importing it would make `--help` wait for torch."""
    source = files("mlp_torch").joinpath(file).read_bytes()
    (found,) = (
        s.value for s in ast.parse(source).body if isinstance(s, ast.AnnAssign) and ast.unparse(s.target) == table
    )
    return tuple(map(ast.literal_eval, found.keys))  # type: ignore[union-attr]


ACTIVATION_NAMES = _names_in("activations.py", "ACTIVATIONS")
LOSS_NAMES = _names_in("losses.py", "TRAINABLE")
NORM_NAMES = ("batch", "layer", "head")  # the last is for a PointNet
ROTATIONS = ("x", "y", "z", "all")
TASKS = ("classification", "regression")
CLASSIFIER_DROPOUT = 0.2  # on arrays and images; in regression its noise shows in the answers

POINTS = 1024
SHUFFLED = "rows"  # as `split_by`

DEFAULTS: dict[str, tuple[Any, Any, Any]] = {  # for arrays and images, for tables, and for point clouds
    "hidden": ([256, 128], [256, 256, 256], [256, 128]),
    "dropout": (None, 0.1, None),
    "norm": ("none", "none", "head"),
    "validation": (0.1, 0.125, 0.1),
    "batch_size": (Settings.batch_size, 256, 32),
    "lr": (Settings.lr, 3e-3, 3e-3),
    "beta2": (Settings.beta2, 0.95, 0.95),
}
CLOUD_DEFAULTS = {"point_hidden": [64, 128, 256], "points": POINTS, "rotate": None, "jitter": 0.0}


def _by_data(name: str, help: str) -> str:
    plain, table, clouds = map(_typed, DEFAULTS[name])
    usual = plain or f"{CLASSIFIER_DROPOUT}, 0 for regression"
    return f"{help}; by default {usual}, or {table} for a table" + (f", {clouds} for clouds" if clouds != plain else "")


def _typed(value: Any) -> Any:
    return " ".join(map(str, value)) if isinstance(value, list) else value


@dataclass(kw_only=True)
class Reading:
    """How to read data, for training and afterwards."""

    data_dir: str | None = option(None, "where mnist, fashion-mnist or cifar10 is, or is downloaded to")
    no_header: bool = option(False, "the table has no header, so its columns are named 1, 2, 3…")
    sheet: str | None = option(
        None, "a workbook's sheet, by name or number; by default the one trained on, or the first with the header"
    )
    encoding: str | None = option(None, "such as cp1251; by default UTF-8, UTF-16 or Western European")
    na: list[str] = option([], "further values that mean missing, such as -200")
    decimal: str | None = option(None, "point or comma, where a number such as 1,234 could be either")
    date_order: str | None = option(None, "day-first or month-first, where a date such as 03/04/2020 could be either")

    def __post_init__(self) -> None:
        for declared in fields(self):  # from Python, a single name or a number will do
            if declared.type == list[str]:
                given = getattr(self, declared.name)
                setattr(
                    self,
                    declared.name,
                    list(map(str, [given] if isinstance(given, str | int | float) else given or ())),
                )
        self.sheet = None if self.sheet is None else str(self.sheet)
        self.decimal = self.decimal and one_of(
            "decimal", {".": "point", ",": "comma"}.get(self.decimal, self.decimal), ("point", "comma")
        )
        self.date_order = self.date_order and one_of("date_order", self.date_order, ("day-first", "month-first"))

    @property
    def styles(self) -> dict[str, str | None]:
        return {"number": self.decimal, "date": self.date_order}


@dataclass(kw_only=True)
class Columns(Reading):
    """What a table's columns are for."""

    target: str | None = option(None, "the column to predict, which makes DATA a table")
    drop: list[str] = option([], "columns to leave out")
    numbers: list[str] = option([], "columns to read as numbers, whatever they seem")
    categories: list[str] = option([], "columns to read as categories")
    dates: list[str] = option([], "columns to read as dates")
    not_na: list[str] = option([], "values that are real, though they look like a code for missing or a mistake")
    split_by: str | None = option(
        None,
        "validate on this column's latest times or on whole groups of it, or with `rows` on shuffled rows; "
        "by default on a column of dates or a repeated identifier, if there is one",
    )


@dataclass(kw_only=True)
class Clouds:
    """For a PointNet."""

    point_hidden: list[int] = option(
        None, f"the widths of the layers that points share; by default {_typed(CLOUD_DEFAULTS['point_hidden'])}"
    )
    points: int = option(None, f"to sample from a mesh, and the most to keep of a cloud; by default {POINTS}")
    rotate: str | None = option(None, "in training, turn each cloud at random round the x, y or z axis, or all")
    jitter: float = option(None, "in training, add noise of this size to the points; a cloud's RMS radius is 1")


@dataclass(kw_only=True)
class Recipe(Settings, Columns, Clouds):
    """The data, the network and how to train it."""

    data: str = option(
        "digits",
        "digits (the default), xor, spirals, shapes, mnist, fashion-mnist, cifar10, an .npz, a table or a folder",
    )
    test: str | None = option(None, "data to score the trained model on; by default a named set's test split")
    task: str | None = option(None, "classification or regression; by default judged from the target")
    validation: float = option(
        None, _by_data("validation", "the share of the rows held out to choose the best epoch, or 0")
    )
    model: str | None = option(None, "mlp, or pointnet for point clouds; by default judged from the data")
    hidden: list[int] = option(
        None, _by_data("hidden", "the hidden layers' widths, or none for a single-layer perceptron")
    )
    activation: str = option("relu", ", ".join(ACTIVATION_NAMES))
    norm: str = option(None, "none, batch or layer; for clouds by default head, which is batch norm after the pool")
    dropout: float | None = option(None, _by_data("dropout", "in hidden layers"))
    loss: str | None = option(None, ", ".join(LOSS_NAMES) + "; by default chosen for the task")
    class_weight: str | None = option(None, "balanced makes every class count equally")
    precision: str = option("tf32", "of matrix products on a GPU: tf32, or the slower float32")
    devices: int = option(1, "train on this many GPUs, or CPU processes, of each machine")
    nodes: int = option(1, "and on this many machines, under torchrun or SLURM")
    batch_size: int = option(None, _by_data("batch_size", "rows per step, on all devices together"))
    lr: float = option(None, _by_data("lr", "the peak learning rate"))
    beta2: float = option(None, _by_data("beta2", "AdamW's second beta"))

    def __post_init__(self) -> None:
        for name in ("target", "split_by"):
            if isinstance(getattr(self, name), list | tuple):
                raise ValueError(f"{name} must name one column, got {getattr(self, name)!r}")
        self.target, self.split_by = (None if name is None else str(name) for name in (self.target, self.split_by))
        self.model = self.model and one_of("model", self.model, ("mlp", "pointnet"))
        if given := [name for name in CLOUD_DEFAULTS if getattr(self, name) is not None]:
            if self.model == "mlp" or self.is_table:
                raise ValueError(f"--{given[0].replace('_', '-')} is for a PointNet on point clouds; drop it")
            self.model = "pointnet"
        if self.is_table and self.is_clouds:
            raise ValueError("a PointNet takes point clouds, and --target makes DATA a table; drop one of the two")
        self._defaulted = [name for name in DEFAULTS if getattr(self, name) is None]
        for name in self._defaulted:
            setattr(self, name, self.usual(name))
        if self.is_clouds:
            self._check_cloud_options()
        Settings.__post_init__(self)
        Columns.__post_init__(self)
        self.task = None if self.task is None else one_of("task", self.task, TASKS)
        self.validation = number("validation", self.validation, below=1)
        self.hidden = [whole("each hidden width", width) for width in self.hidden]
        self.activation = one_of("activation", self.activation, ACTIVATION_NAMES)
        self.norm = one_of("norm", self.norm, ("none", *NORM_NAMES))
        self.dropout = None if self.dropout is None else number("dropout", self.dropout, below=1)
        if self.loss is not None:  # the 0-1 loss gets through, to be refused with its reason
            zero_one = str(self.loss).lower().replace("-", "_") in ("zero_one", "0_1")
            self.loss = "zero_one" if zero_one else one_of("loss", self.loss, LOSS_NAMES)
        self.class_weight = self.class_weight and one_of("class_weight", self.class_weight, ("balanced",))
        self.precision = one_of("precision", self.precision, ("tf32", "float32"))
        self.devices, self.nodes = whole("devices", self.devices), whole("nodes", self.nodes)
        if self.devices * self.nodes > 1:
            self.stream = True
            if ":" in self.device:
                first = int(self.device.partition(":")[2])
                numbers = ",".join(map(str, range(first, first + self.devices)[:16]))
                raise ValueError(
                    f"--device {self.device} names one GPU, but this run has several processes; "
                    f"pass --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES={numbers}"
                )
        for declared in () if self.is_table else fields(Columns):
            if declared.name not in ("data_dir", "not_na") and getattr(self, declared.name):
                raise ValueError(f"--{declared.name.replace('_', '-')} is for a table; name its target with --target")
        self._refuse_unused_options()

    @property
    def is_table(self) -> bool:
        return self.target is not None

    @property
    def is_clouds(self) -> bool:
        return self.model == "pointnet"

    def usual(self, name: str) -> Any:
        """That option's default for this kind of data."""
        return DEFAULTS[name][self.is_table + 2 * self.is_clouds]

    def smoothing_for(self, validation_rows: int) -> float:
        """Label smoothing lowers the error and biases the probabilities, so it needs rows to calibrate them on."""
        smoothing, fewest = (0.1, 50) if self.is_table else (0.2, 25) if self.is_clouds else (0.0, 0)
        return smoothing if validation_rows >= fewest and not self.class_weight else 0.0

    def for_clouds(self) -> Self:
        """The recipe once its data has turned out to be point clouds, with their defaults for what was not given."""
        changes: dict[str, Any] = dict.fromkeys(self._defaulted)
        return replace(self, model="pointnet", **changes)

    def epochs_for(self, steps_per_epoch: int) -> int:
        if self.epochs or not (self.is_table or self.is_clouds):
            return super().epochs_for(steps_per_epoch)
        return max(64 if self.is_table else USUAL_EPOCHS, -(-1000 // steps_per_epoch))

    def _refuse_unused_options(self) -> None:
        self.refuse_unused(self.usual("beta2"))
        if self.split_by not in (None, SHUFFLED) and not self.validation:
            raise ValueError("--split-by chooses the validation rows, but --validation is 0; drop one of the two")
        for name, idle in {"dropout": (0, self.usual("dropout")), "norm": ("none",), "activation": ("relu",)}.items():
            if not self.hidden and not self.is_clouds and getattr(self, name) not in idle:
                raise ValueError(
                    f"--{name} is for hidden layers, and there are none; drop it, or give --hidden a width"
                )

    def _check_cloud_options(self) -> None:
        for name, default in CLOUD_DEFAULTS.items():
            if getattr(self, name) is None:
                setattr(self, name, default)
        self.point_hidden = [whole("each of point_hidden", width) for width in self.point_hidden]
        if not self.point_hidden:
            raise ValueError("--point-hidden needs at least one width, that of the layer which is pooled")
        self.points, self.jitter = whole("points", self.points), number("jitter", self.jitter)
        self.rotate = self.rotate and one_of("rotate", self.rotate, ROTATIONS)
