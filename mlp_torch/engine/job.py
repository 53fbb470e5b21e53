"""What is to be trained, on which rows, checked once before any step is taken."""

import copy
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from mlp_torch import losses
from mlp_torch.backprop.broadcasting import shape_fault
from mlp_torch.backprop.labels import check_labels
from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.data.disk import Stored, stored_arguments
from mlp_torch.data.split import Split, split_rows
from mlp_torch.data.tensors import as_tensor, require_finite, require_finite_inputs
from mlp_torch.engine.edges import edges_of
from mlp_torch.engine.members import Members, ModelWithLoss, require_room, trainable_dtype
from mlp_torch.engine.rows import Rows, Transfer
from mlp_torch.engine.units import Rescaling
from mlp_torch.memory import CPU, fits_whole, is_out_of_memory
from mlp_torch.runtime import evaluating, isolated, resolve_device
from mlp_torch.settings import Settings


class Job:
    """The data, the loss, the settings and the members' weights.

    The data goes to the device, unless the job is `streamed`: then each batch does, through `prepare` if there is one.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Any,
        y: Any,
        loss: nn.Module | str | None,
        validation: Any,
        settings: Settings,
        prepare: Callable[[Tensor], Any] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be an nn.Module, such as MLP([4, 16, 3]), got {model!r}")
        self.model, self.settings = model, settings
        self.device, self.dtype = resolve_device(settings.device), trainable_dtype(model)
        looks_up = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
        self.transfer = Transfer(self.device, self.dtype, looks_up, prepare)
        loss = None if loss is None else losses.trainable(loss)
        inputs = stored_arguments("x", x)
        copied = sum(value.shape.numel() for value in inputs if not self._in_place(value))
        self.streamed = settings.stream or not fits_whole(self.dtype.itemsize * copied, self.device)
        data = self._rows(inputs, y, "")
        for name, parameter in model.named_parameters():
            if not parameter.isfinite().all():
                raise ValueError(f"the model's {name!r} holds NaN or infinity before training; build a new model")
        require_room(model, settings.members, min(settings.batch_size, len(data)), self.device)
        learns = loss is not None and any(parameter.requires_grad for parameter in loss.parameters())
        self.trained = (
            ModelWithLoss(model, loss) if loss is not None and learns else model
        )  # what a member is a copy of
        self.members = Members(self.trained, settings.members, self.device, settings.seed)
        self.rescaling: Rescaling | None = None  # set if training is to run in standardised units
        scores = self._try_model(data, "x")
        self.loss = copy.deepcopy(self._usual_loss(scores, data) if loss is None else loss).to(self.device, self.dtype)
        self._check_labels(data, scores, "y")
        self.training, self.validation = self._split(data, validation)
        if settings.patience and not self.validation:
            raise ValueError("patience needs validation rows to judge epochs by; hold some out, or drop patience")
        self.batches = self._batches()
        self.steps_per_epoch = sum(steps for steps, _ in self.batches)
        self.epochs = settings.epochs_for(self.steps_per_epoch)
        self.outputs = math.prod(scores.shape[1:])

    @property
    def link(self) -> str | None:
        """How this loss's scores become probabilities, if they do."""
        rule = LOSS_RULES.get(type(self.loss))
        return rule.formula.link if rule else None

    @property
    def flops_per_row(self) -> int:
        """Of one member's step, at most: as if every weight met every point of a cloud."""
        return 6 * self.members.values.shape[1] * self.training.x[0].shape[1:-1].numel()

    @property
    def loss_factor(self) -> float:
        """Turns the loss that is trained on into the user's units."""
        return self.rescaling.loss_factor if self.rescaling else 1.0

    def model_of(self, network: nn.Module) -> nn.Module:
        return network.model if isinstance(network, ModelWithLoss) else network

    def loss_of(self, network: nn.Module) -> nn.Module:
        return network.loss if isinstance(network, ModelWithLoss) else self.loss

    def _usual_loss(self, scores: Tensor, data: Rows) -> nn.Module:
        """Floats are regressed on, unless they are all 0 or 1 and the scores come straight from a Linear layer.

        Other targets are class indices, or binary labels where each has a score of its own.
        """
        y = data.y
        if y.is_floating_point():
            labels = y.any() and not y.all() and (y == y.bool()).all()
            if not labels or not edges_of(self.members.networks[0], data.take(data.index[:3])[0])[1]:
                return losses.MSELoss()
            if y.ndim == 2 and y.shape[1] > 1 and (y.sum(1) == 1).all():
                return losses.CrossEntropyLoss()
            return losses.LogisticLoss()
        return losses.LogisticLoss() if scores.shape[1:].numel() == y.shape[1:].numel() else losses.CrossEntropyLoss()

    def _in_place(self, value: Stored) -> bool:
        return isinstance(value, Tensor) and (value.device, value.dtype) == (self.device, self.dtype)

    def _rows(self, x: Any, y: Any, prefix: str) -> Rows:
        inputs, target = stored_arguments(f"{prefix}x", x), as_tensor(f"{prefix}y", y)
        for value in inputs:
            if len(value) != len(target):
                raise ValueError(
                    f"{prefix}x has {len(value):,} rows but y has {len(target):,}; give one target per row"
                )
        home = CPU if self.streamed else self.device
        target, index = (
            require_finite(f"{prefix}y", self.transfer.typed(target, home, False)),
            torch.arange(len(target), device=home),
        )
        if not self.streamed:
            return Rows(require_finite_inputs(f"{prefix}x", self.transfer.inputs(inputs)), target, index)
        inputs = tuple(value.cpu() if isinstance(value, Tensor) else value for value in inputs)
        # Rows from a disk are checked as they are read.
        if self.transfer.prepare is None and all(isinstance(value, Tensor) for value in inputs):
            require_finite_inputs(f"{prefix}x", cast(tuple[Tensor, ...], inputs))
        return Rows(inputs, target, index, self.transfer.batch)

    def _try_model(self, data: Rows, name: str) -> Tensor:
        """The scores of the first few rows."""
        x, y = data.take(data.index[:3])
        try:
            with torch.no_grad(), isolated(self.device), evaluating(network := self.members.networks[0]):
                scores = network(*x)
        except (RuntimeError, IndexError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            first = next((m for m in self.model.modules() if isinstance(m, nn.Linear)), None)
            hint = f"; its first Linear layer takes (rows, {first.in_features})" if first else ""
            shapes = ", ".join(str(tuple(value.shape)) for value in data.x)
            raise ValueError(f"the model cannot take {name} of shape {shapes}{hint}: {error}") from error
        if not isinstance(scores, Tensor) or scores.shape[:1] != y.shape[:1]:
            raise ValueError(f"the model must return one row of scores per row of {name}; pass (rows, features)")
        return scores

    def _check_labels(self, data: Rows, scores: Tensor, name: str) -> None:
        if type(self.loss) is nn.NLLLoss and data.y.is_floating_point():
            raise ValueError(f"NLLLoss needs integer class indices, got {data.y.dtype}; pass {name}.long()")
        if type(self.loss) in (nn.MSELoss, nn.BCEWithLogitsLoss):
            data.y = data.y.to(self.dtype)
        elif not data.y.is_floating_point() and type(self.loss) in LOSS_RULES:
            data.y = data.y.long()
        if self.link == "softmax" and scores.shape[1:].numel() == 1:
            raise ValueError(
                "a softmax over one score is always 1, so nothing would be learned; "
                "give the model one output per class, or use the logistic loss"
            )
        with torch.no_grad(), isolated(self.device):
            sample = data.y[: len(scores)].to(self.device)
            # One target for each score, such as (rows,) for (rows, 1), is given the scores' shape if the loss needs it.
            lone = sample.shape != scores.shape and sample.squeeze().shape == scores.squeeze().shape
            if lone and shape_fault(self.loss, scores, sample):
                data.y, sample = data.y.reshape(-1, *scores.shape[1:]), sample.view(scores.shape)
            check_labels(self.loss, scores, sample, data.y, name)
        with torch.enable_grad(), isolated(self.device):
            if self.trained is self.model and self.loss(scores, sample).requires_grad:
                raise ValueError(
                    "the loss uses a parameter that it does not hold, which would not be the one that fit trains; "
                    "write the loss as an nn.Module, with that parameter or the model as an attribute"
                )

    def _split(self, data: Rows, validation: Any) -> tuple[Rows, list[Rows]]:
        """The training rows, as (members, rows), and each member's validation rows, if there are any."""
        members = self.settings.members
        if isinstance(validation, tuple | list) and len(validation) == 2:
            held = self._rows(validation[0], validation[1], "validation ")
            self._check_labels(held, self._try_model(held, "validation x"), "validation y")
            return data.only(data.index.expand(members, -1)), [held] * members
        if not isinstance(validation, Split):
            rule = LOSS_RULES.get(type(self.loss))
            one_class_each = rule and rule.formula.classifies and data.y.numel() == len(data)
            classes = data.y.cpu().round() if one_class_each else None  # a soft label goes with the nearer class
            validation = split_rows(data.x, validation or 0, self.settings.seed, members, classes)
        # Members step together, so where whole groups leave one with fewer rows, it sees some of them twice.
        most = max(map(len, validation.training))
        index = torch.stack([rows[torch.arange(most) * len(rows) // most] for rows in validation.training])
        folds = [data.only(rows) for rows in validation.validation if len(rows)]
        return data.only(index), folds

    def _batches(self) -> list[tuple[int, int]]:
        """An epoch as runs of (steps, rows per step): the full batches, then the short one."""
        size = self.settings.batch_size
        full, rest = divmod(len(self.training), size)
        norms = any(isinstance(module, nn.BatchNorm1d) for module in self.model.modules())
        if norms and min(size, len(self.training)) == 1 and self._needs_two_rows():
            raise ValueError("batch norm needs at least two rows in a batch; raise batch_size, or use layer norm")
        if rest == 1 and full and norms:
            full, rest = full - 1, size + 1  # one row has no variance, so it joins the batch before it
        return [(steps, rows) for steps, rows in ((full, size), (1, rest)) if steps and rows]

    def _needs_two_rows(self) -> bool:
        """Unless its batch norms take their statistics along a further axis."""
        try:
            with torch.no_grad(), isolated(self.device):
                copy.deepcopy(self.members.networks[0])(*self.training.take(self.training.index[0, :1])[0])
        except ValueError:
            return True
        return False
