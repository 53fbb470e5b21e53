"""What runs under a Lightning Trainer: our `fit` and `MLPModule`, and a minimal module of someone's own."""

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from bench.work import SAMPLES, Timer, Work, laps
from mlp_torch import fit
from mlp_torch.lightning import FitResult

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")
# Importing Lightning sets this. Without a GPU it adds a failed library search to every torch.optim step.
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


class Stopwatch(Callback):
    """Notes when each Trainer epoch ends."""

    def __init__(self, work: Work) -> None:
        self.work, self.marks = work, list[float]()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.marks.append(self.work.now())


def fitted(work: Work, model: nn.Module, data: tuple[Tensor, Tensor], **options: Any) -> FitResult:
    usual: dict[str, Any] = {"batch_size": work.batch, "validation": 0, "schedule": "constant", "device": work.device}
    usual["members"] = work.members
    return fit(model, *data, **usual | options)


def ours(work: Work, activation: str = "relu", dropout: float = 0.0, **options: Any) -> Timer:
    x, y = work.data()
    y = nn.functional.one_hot(y, work.sizes[-1]).float() if options.get("loss") == "mse" else y

    def run(epochs: int) -> list[float]:
        watch, model = Stopwatch(work), work.model(activation, dropout)
        fitted(work, model, (x, y), epochs=epochs * (SAMPLES + 1), callbacks=watch, block_epochs=epochs, **options)
        return laps(watch.marks, epochs)

    return run


def check(work: Work) -> str:
    """The engine that `auto` takes, once two epochs have given autograd's losses and one step autograd's gradient."""
    x, y = work.data()
    start = nn.utils.parameters_to_vector(work.model().parameters())
    moves, results = [], []
    for engine in ("auto", "autograd"):
        results.append(fitted(work, work.model(), (x, y), epochs=2, engine=engine))
        one = fitted(
            work, work.model(), (x[: work.batch], y[: work.batch]), epochs=1, engine=engine, optimizer="sgd", lr=1
        )
        moves.append(nn.utils.parameters_to_vector(one.model.parameters())[: len(start)] - start)
    found, expected = (result.history[-1]["train_loss"] for result in results)
    error = float((moves[0] - moves[1]).detach().norm() / moves[1].detach().norm())
    if abs(found - expected) > 0.02 * expected or error > (0.1 if work.on_gpu and work.precision == "tf32" else 0.01):
        raise SystemExit(f"on {work}, our loss is {found} and autograd's {expected}; gradients differ by {error:.1e}")
    return results[0].engine


class Minimal(LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


def stock_lightning(work: Work, module: Callable[[nn.Module], LightningModule] = Minimal, **options: Any) -> Timer:
    """A Trainer, bare-bones unless it has other options, on a stock DataLoader. Its epochs are timed one by one."""
    loader = DataLoader(TensorDataset(*(tensor.cpu() for tensor in work.data())), work.batch, shuffle=True)
    device, options = torch.device(work.device), options or {"barebones": True}
    options |= {"accelerator": device.type, "devices": [device.index] if work.on_gpu else 1, "max_epochs": SAMPLES + 1}

    def run(epochs: int) -> list[float]:
        Trainer(callbacks=(watch := Stopwatch(work)), **options).fit(module(work.model()), loader)
        return laps(watch.marks, 1)

    return run
