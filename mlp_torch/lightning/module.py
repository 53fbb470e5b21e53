"""An ordinary LightningModule, for any Trainer and any DataLoader."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn

from mlp_torch import checkpoint, losses
from mlp_torch.backprop.function import loss_through_rules, through_rules
from mlp_torch.backprop.labels import require_fitting_shape
from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.backprop.registry import NoRuleError, layers_of
from mlp_torch.blueprint import Blueprint, build_loss, build_model, describe_loss, describe_model, require_weights_for
from mlp_torch.checks import one_of
from mlp_torch.engine.course import DivergedError
from mlp_torch.engine.optimizers import stock_optimizer
from mlp_torch.engine.schedule import rate_factor
from mlp_torch.engine.scoring import mistakes
from mlp_torch.runtime import arguments, evaluating
from mlp_torch.settings import SCHEDULES, Settings

UNSAVED = "custom"  # stands in a checkpoint for an argument that is code


class MLPModule(LightningModule):
    """Trains `model` on batches of (x, y), where x may be a tuple of the model's arguments.

    It logs `train_loss`, `val_loss` and `test_loss`, and for a classifier `val_accuracy` and `test_accuracy`.

    Args:
        model: Any module.
        loss: A loss or its name.
        gradients: "manual" for the hand-derived rules, "autograd", or "auto": the rules wherever they cover the model.
        lr: The learning rate.
        optimizer: "adamw", "sgd" (with momentum 0.9), or a class or function called as `optimizer(parameters, lr=lr)`.
        scheduler: None or "constant"; "cosine" for warm-up and decay over the Trainer's steps; or a function that
            takes the optimizer and returns a scheduler, stepped every epoch, or Lightning's dictionary for one.
        weight_decay: For "adamw" and "sgd"; by default torch's own.
    """

    def __init__(
        self,
        model: nn.Module | Blueprint,
        loss: nn.Module | str | Blueprint = "cross_entropy",
        gradients: str = "auto",
        lr: float = 1e-3,
        optimizer: str | Callable[..., torch.optim.Optimizer] = "adamw",
        scheduler: str | Callable[[torch.optim.Optimizer], Any] | None = None,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__()
        for name, value in (("model", model), ("loss", loss)):
            if value == UNSAVED:
                raise ValueError(f"the checkpoint's {name} is not one of ours; pass {name}=... to load_from_checkpoint")
        self.model = build_model(model) if isinstance(model, dict) else model
        if not isinstance(self.model, nn.Module):
            raise ValueError(f"model must be an nn.Module, such as MLP([4, 16, 3]), got {model!r}")
        dtype = next(self.model.parameters(), torch.empty(0)).dtype
        self.loss = build_loss(loss, dtype) if isinstance(loss, dict) else losses.trainable(loss)
        gradients = one_of("gradients", gradients, ("auto", "manual", "autograd"))
        named = isinstance(optimizer, str) and optimizer != UNSAVED
        checked = Settings(lr=lr, optimizer=str(optimizer) if named else "adamw", weight_decay=weight_decay)
        if isinstance(scheduler, str) and scheduler != UNSAVED:
            scheduler = one_of("scheduler", scheduler, SCHEDULES)
        if callable(optimizer) and weight_decay is not None:
            raise ValueError("weight_decay is for a named optimizer; give it to your own with functools.partial")
        self._factories: dict[str, Any] = {"optimizer": optimizer, "scheduler": scheduler}
        self._use_rules(gradients)
        self._shapes_checked = type(self.loss) in LOSS_RULES  # a loss with a rule checks them itself
        self.save_hyperparameters(
            {
                "model": describe_model(self.model) or UNSAVED,
                "loss": describe_loss(self.loss) or UNSAVED,
                "gradients": gradients,
                "lr": checked.lr,
                "optimizer": checked.optimizer if named else UNSAVED,
                "scheduler": UNSAVED if callable(scheduler) else scheduler,
                "weight_decay": checked.weight_decay,
            },
            frame=inspect.currentframe(),  # or Lightning makes a reference cycle that holds every caller's variables
        )

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Lightning's own, except that the file is never allowed to run code, wherever it comes from."""
        kwargs["weights_only"] = True
        if isinstance(checkpoint_path, str | os.PathLike) and os.path.isfile(checkpoint_path):
            content = checkpoint.plain_values(checkpoint_path)  # for its clear errors
            with checkpoint.incomplete(checkpoint_path):
                if isinstance(model := content.get("hyper_parameters", {}).get("model"), dict):
                    require_weights_for(model, len(content["state_dict"]))
        try:
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        except KeyError as error:
            raise ValueError(
                f"{str(checkpoint_path)!r} was not saved by a Trainer; open a run's model.ckpt with mlp_torch.load"
            ) from error

    def forward(self, *inputs: Tensor | None, **named: Tensor | None) -> Tensor:
        return self.model(*inputs, **named)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        loss = self.loss_of(self.model, self.loss, *_parts(batch))
        self._log_loss(loss.detach())
        return loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._measure("val", batch)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._measure("test", batch)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The scores of a batch that is x, (x,) or (x, y)."""
        return self.model(*_arguments(batch if isinstance(batch, Tensor) else batch[0]))

    def configure_optimizers(self) -> Any:
        saved, (make_optimizer, make_scheduler) = self.hparams, self._factories.values()
        for name, value in self._factories.items():
            if value == UNSAVED:
                raise ValueError(f"a checkpoint cannot hold your own {name}; pass {name}=... to load_from_checkpoint")
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if callable(make_optimizer):
            optimizer = make_optimizer(parameters, lr=saved["lr"])
        else:
            settings = Settings(lr=saved["lr"], optimizer=saved["optimizer"], weight_decay=saved["weight_decay"])
            optimizer = stock_optimizer(parameters, settings, fused=self._may_fuse())
        if callable(make_scheduler):
            return {"optimizer": optimizer, "lr_scheduler": make_scheduler(optimizer)}
        if make_scheduler == "cosine":
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self._cosine(optimizer), "interval": "step"}}
        return optimizer

    def on_train_epoch_end(self) -> None:
        self._require_finite_weights()

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        self._require_finite_weights()
        content[checkpoint.FORMAT_KEY] = checkpoint.FORMAT
        content["hyper_parameters"] = {**content["hyper_parameters"], "model": describe_model(self.model) or UNSAVED}

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        checkpoint.require_format(content.get(checkpoint.FORMAT_KEY, checkpoint.FORMAT), "the checkpoint")

    def loss_of(self, model: nn.Module, loss: nn.Module, x: tuple[Tensor, ...], y: Tensor) -> Tensor:
        """A training batch's loss, ready for `backward`."""
        with ExitStack() as stack:
            for layer in model.modules() if len(y) == 1 else ():  # one row has no variance of its own
                if isinstance(layer, nn.BatchNorm1d):
                    stack.enter_context(evaluating(layer))
            if self.gradients == "manual" and self.manual_loss and not y.requires_grad:
                return loss_through_rules(layers_of(model), layers_of(loss, name="loss")[0], x, y)
            scores = through_rules(layers_of(model), x[0], x[1:]) if self.gradients == "manual" else model(*x)
        if not self._shapes_checked and isinstance(scores, Tensor) and isinstance(y, Tensor) and len(y) > 1:
            require_fitting_shape(loss, scores, y)
            self._shapes_checked = True
        return loss(scores, y)

    def _log_loss(self, loss: Tensor) -> None:
        """As `self.log(prog_bar=True)` would, which costs as much as a small network's whole step."""
        if (trainer := self._trainer) is None or trainer.barebones:
            return
        trainer.callback_metrics["train_loss"] = trainer.logged_metrics["train_loss"] = loss
        if trainer.progress_bar_callback:
            trainer.progress_bar_metrics["train_loss"] = loss.item()
        if (
            trainer.loggers
            and trainer._logger_connector.should_update_logs
            and not trainer.fit_loop._should_accumulate()
        ):
            trainer._logger_connector.log_metrics({"train_loss": loss})

    def _require_finite_weights(self) -> None:
        if not torch.stack([p.detach().sum(dtype=torch.float32) for p in self.parameters()]).isfinite().all():
            raise DivergedError.advising("the weights stopped being finite, and are not saved", self.hparams["lr"])

    def _use_rules(self, gradients: str) -> None:
        """Settle `self.gradients`. A loss without a rule is left to autograd, around the model's rules."""
        self.gradients, self.manual_loss = "autograd", False
        if gradients != "autograd":
            try:
                layers_of(self.model)
            except NoRuleError as error:
                if gradients == "manual":
                    raise
                warnings.warn(f"training with autograd, because {error.reason}", stacklevel=3)
            else:
                self.gradients = "manual"
                with suppress(NoRuleError):
                    self.manual_loss = bool(layers_of(self.loss))

    def _may_fuse(self) -> bool:
        """Lightning cannot clip a fused optimizer's gradients in mixed precision, nor shard its work."""
        trainer = self._trainer
        if trainer is None or type(trainer.strategy) not in (SingleDeviceStrategy, DDPStrategy):
            return False
        return self.device.type in ("cpu", "cuda") and not (trainer.gradient_clip_val and "mixed" in trainer.precision)

    def _cosine(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < float("inf"):
            raise ValueError("the cosine scheduler needs to know the run's length; give the Trainer max_steps")
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: rate_factor(torch.tensor(float(step)), int(steps), Settings.warmup).item()
        )

    def _measure(self, stage: str, batch: Any) -> None:
        x, y = _parts(batch)
        scores, rule = self.model(*x), LOSS_RULES.get(type(self.loss))
        measures = {f"{stage}_loss": self.loss(scores, y)}
        if rule and rule.formula.classifies:
            wrong, cases = mistakes(*rule.prepare(self.loss, scores, y))
            measures[f"{stage}_accuracy"] = 1 - wrong.sum() / cases.sum().clamp(min=1)
        self.log_dict(measures, prog_bar=True, batch_size=len(y), sync_dist=True)


def _parts(batch: Any) -> tuple[tuple[Tensor, ...], Tensor]:
    """A batch is (x, y), ((x1, x2), y) or (x1, x2, y)."""
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise ValueError(f"each batch must be a pair (x, y), got {type(batch).__name__}; try TensorDataset(x, y)")
    *inputs, y = batch
    return _arguments(inputs[0] if len(inputs) == 1 else inputs), y


def _arguments(x: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    return (x,) if isinstance(x, Tensor) else arguments(tuple(x))
