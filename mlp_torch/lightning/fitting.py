"""`fit`: tensors in, a trained model out."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from torch import nn

from mlp_torch.checks import whole
from mlp_torch.engine.course import Epoch
from mlp_torch.engine.job import Job
from mlp_torch.engine.rescaling import require_skill, rescale
from mlp_torch.lightning.callbacks import names_of, needing_steps, reads_gradients
from mlp_torch.lightning.trainer import LESS_MEMORY, course_for, run_course
from mlp_torch.memory import explaining_gpu_memory
from mlp_torch.settings import Settings


@dataclass
class FitResult:
    model: nn.Module  # in evaluation mode: the one passed in, or with several members a new Ensemble
    history: list[Epoch] = field(repr=False)  # per epoch; with several members, the mean of those still training
    best_epochs: list[int]  # the epoch, from 1, whose weights each member keeps
    engine: str
    engine_reason: str
    device: torch.device


def fit(
    model: nn.Module,
    x: Any,
    y: Any,
    loss: nn.Module | str | None = None,
    *,
    epochs: int | None = Settings.epochs,
    batch_size: int = Settings.batch_size,
    lr: float = Settings.lr,
    validation: Any = 0.1,
    optimizer: str = Settings.optimizer,
    momentum: float = Settings.momentum,
    beta2: float = Settings.beta2,
    weight_decay: float | None = Settings.weight_decay,
    schedule: str = Settings.schedule,
    warmup: float = Settings.warmup,
    clip: float | None = Settings.clip,
    patience: int | None = Settings.patience,
    members: int = Settings.members,
    seed: int = Settings.seed,
    engine: str = Settings.engine,
    device: str | torch.device = Settings.device,
    stream: bool = Settings.stream,
    scale: str | bool = "auto",
    logger: Logger | Iterable[Logger] | None = None,
    callbacks: Callback | Iterable[Callback] | None = None,
    block_epochs: int | None = None,
) -> FitResult:
    """Train `model` on the rows of x, and keep the weights of its best epoch.

    If training diverges this raises `DivergedError` and leaves `model` as it was. Ctrl-C puts the best weights so far
    into a single `model` before it is passed on. `Settings` describes the options that are not listed here.

    Args:
        x: A tensor or array with one example per row, or a tuple of them for a model with several arguments.
            A memory-mapped array that is too large for the device is read a batch at a time.
        y: One target per row, as the loss takes them.
        loss: A loss or its name. By default cross-entropy for classes, the logistic loss for 0/1 labels, else MSE.
        validation: The share of the rows to hold out, an (x, y) pair, or 0 to keep the last epoch's weights.
        scale: With "auto", numbers that are far from unit scale are standardised for training, and that is folded
            into the first and last Linear layer, so the model still takes raw values. False uses them as they are.
        logger: Lightning loggers, which get every epoch's measures.
        callbacks: Lightning callbacks. One that must see each step or each validation batch makes training slower.
        block_epochs: Epochs per block, which never changes the result: 1 with callbacks, else a quarter second's worth.

    >>> from mlp_torch import MLP
    >>> x, y = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([0, 1, 1, 0])
    >>> fit(MLP([2, 32, 2]), x, y, epochs=300, lr=0.01, validation=0).model(x).argmax(1)
    tensor([0, 1, 1, 0])
    """
    settings = Settings(
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        optimizer=optimizer,
        momentum=momentum,
        beta2=beta2,
        weight_decay=weight_decay,
        schedule=schedule,
        warmup=warmup,
        clip=clip,
        patience=patience,
        members=members,
        seed=seed,
        engine=engine,
        device=str(device),
        stream=stream,
    )
    settings.refuse_unused(Settings.beta2)
    if scale not in ("auto", True, False):
        raise ValueError(f'scale must be "auto" or False, got {scale!r}')
    loggers, hooks = _listed("logger", logger, Logger), _listed("callbacks", callbacks, Callback)
    if (stepping := needing_steps(hooks)) and (settings.engine == "fused" or block_epochs not in (None, 1)):
        raise ValueError(f"{names_of(stepping)} must see every step, so drop engine='fused' and block_epochs")
    if settings.stream and block_epochs not in (None, 1):
        raise ValueError("streamed data is not trained on in blocks; drop block_epochs")
    if block_epochs is not None or hooks:
        block_epochs = whole("block_epochs", 1 if block_epochs is None else block_epochs)
    with explaining_gpu_memory(LESS_MEMORY):
        job = Job(model, x, y, loss, validation, settings)
        # Gradients can be shown only on the weights that really train, which must then be in the user's units.
        unscaled = scale and rescale(job, x, y, validation, allowed=not any(map(reads_gradients, hooks)))
        course = course_for(job, by_steps=bool(stepping))
        interruption = run_course(course, loggers, block_epochs=block_epochs, users=hooks)
    if unscaled and course.finished:
        require_skill(job, course.survivors[0], unscaled)
    trained = course.trained(model)
    if interruption:
        signal.raise_signal(interruption)  # for whatever handler the caller has
    best_epochs = course.best.epoch[course.survivors].tolist()
    reason = f"step by step, for {names_of(stepping)}" if stepping and course.engine == "manual" else course.reason
    return FitResult(trained, course.history, best_epochs, course.engine, reason, job.device)


def _listed(name: str, given: Any, kind: Any) -> list[Any]:
    items = list(given) if isinstance(given, Iterable) else [given] if given else []
    for item in items:
        if any(base.__module__.startswith("pytorch_lightning.") for base in type(item).__mro__):
            raise ValueError(
                f"{type(item).__name__} comes from pytorch_lightning, whose classes do not work with those of the "
                "lightning package that fit uses; import from lightning.pytorch instead"
            )
    if not all(isinstance(item, kind) for item in items):
        raise ValueError(f"{name} must be a Lightning {kind.__name__} or a list of them, got {given!r}")
    return items
