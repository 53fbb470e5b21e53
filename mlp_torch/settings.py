"""The training options that `fit` and the command line share. This file does not import torch."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from mlp_torch.checks import number, one_of, whole

ENGINES = ("auto", "fused", "manual", "autograd")
OPTIMIZERS = ("adamw", "sgd")
SCHEDULES = ("cosine", "constant")
USUAL_EPOCHS = 40
FEWEST_STEPS = 2000
MOST_MEMBERS = 10_000


def option(default: Any, help: str) -> Any:
    """A dataclass field with the text that `--help` shows for it."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": help})
    return field(default=default, metadata={"help": help})


@dataclass(kw_only=True)
class Settings:
    """How to train. Values are checked, and made plain Python values, on construction."""

    epochs: int | None = option(
        None, f"passes over the rows; by default {USUAL_EPOCHS} (64 for a table), or more on little data"
    )
    batch_size: int = option(128, "rows per step")
    lr: float = option(1e-3, "the peak learning rate")
    optimizer: str = option("adamw", "adamw, or sgd with momentum")
    momentum: float = option(0.9, "SGD's momentum, or AdamW's first beta")
    beta2: float = option(0.999, "AdamW's second beta")
    weight_decay: float | None = option(None, "by default 0.01 for adamw and 0 for sgd")
    schedule: str = option("cosine", "cosine (a linear warm-up, then decay towards 0) or constant")
    warmup: float = option(0.05, "the share of the steps that the cosine schedule spends warming up")
    clip: float | None = option(None, "scale each step's gradient down to at most this norm")
    patience: int | None = option(None, "stop after this many epochs without a better validation score")
    members: int = option(1, "train this many networks at once, and average them")
    seed: int = option(0, "decides the validation rows, the row order and dropout")
    engine: str = option("auto", ", ".join(ENGINES))
    device: str = option("auto", "auto, cpu, cuda or cuda:N")
    stream: bool = option(False, "read the data a batch at a time, as is done anyway if it is too large for the device")

    def __post_init__(self) -> None:
        self.epochs = None if self.epochs is None else whole("epochs", self.epochs)
        self.batch_size = whole("batch_size", self.batch_size)
        self.lr = number("lr", self.lr, zero=False)
        self.optimizer = one_of("optimizer", self.optimizer, OPTIMIZERS)
        self.momentum = number("momentum", self.momentum, below=1)
        self.beta2 = number("beta2", self.beta2, below=1)
        self.weight_decay = None if self.weight_decay is None else number("weight_decay", self.weight_decay)
        self.schedule = one_of("schedule", self.schedule, SCHEDULES)
        self.warmup = number("warmup", self.warmup, below=1)
        self.clip = None if self.clip is None else number("clip", self.clip, zero=False)
        self.patience = None if self.patience is None else whole("patience", self.patience)
        self.members = whole("members", self.members)
        if self.members > MOST_MEMBERS:
            raise ValueError(f"members must be at most {MOST_MEMBERS:,}, got {self.members:,}; use fewer members")
        self.seed = whole("seed", self.seed, least=0)
        self.engine = one_of("engine", self.engine, ENGINES)
        self.device, self.stream = str(self.device), bool(self.stream)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise ValueError(f"device must be auto, cpu, cuda or cuda:N, got {self.device!r}")

    def refuse_unused(self, usual_beta2: float) -> None:
        """Refuse an option that has been changed, though another makes it meaningless."""
        if self.optimizer != "adamw" and self.beta2 != usual_beta2:
            raise ValueError("beta2 is for the adamw optimizer; drop it, or use adamw")
        if self.schedule != "cosine" and self.warmup not in (0, Settings.warmup):
            raise ValueError("warmup is for the cosine schedule; drop it, or use that schedule")

    @property
    def decay(self) -> float:
        return default_decay(self.optimizer) if self.weight_decay is None else self.weight_decay

    def epochs_for(self, steps_per_epoch: int) -> int:
        return self.epochs or max(USUAL_EPOCHS, math.ceil(FEWEST_STEPS / steps_per_epoch))


def default_decay(optimizer: str) -> float:
    """torch's own default for that optimizer."""
    return 0.01 if optimizer == "adamw" else 0.0
