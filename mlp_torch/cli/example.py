"""The network, loss and batch that `check` and `graph` work on."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlp_torch import losses
from mlp_torch.data import sources
from mlp_torch.data.tensors import as_tensor, require_finite
from mlp_torch.memory import require_memory
from mlp_torch.mlp import MLP
from mlp_torch.predictor import load
from mlp_torch.recipe import Reading
from mlp_torch.runtime import isolated, reseed, resolve_device
from mlp_torch.settings import Settings

ON_PAPER = 8  # networks no wider than this get round numbers


@dataclass
class Example:
    model: nn.Module
    loss: nn.Module
    x: Tensor
    y: Tensor
    mask: Tensor | None = None

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return (self.x,) if self.mask is None else (self.x, self.mask.to(self.x.device))

    def values(self) -> dict[str, Any]:
        """In the form that `--values` reads."""
        return {name: value.tolist() for name, value in (("x", self.x), ("y", self.y), *self.model.named_parameters())}


def build(
    checkpoint: str | None,
    data: str | None,
    reading: Reading,
    values: str | None,
    batch_size: int | None,
    seed: int,
    device: str,
    **network: Any,
) -> Example:
    """A checkpoint's network on some rows of its data, or a seeded random one."""
    Settings(seed=seed, device=device, batch_size=1 if batch_size is None else batch_size)  # checks them
    place, network = resolve_device(device), {name: value for name, value in network.items() if value is not None}
    with isolated(cpu := torch.device("cpu")):
        reseed(cpu, seed, "example")
        if checkpoint is None:
            sources.require_used(reading, None)
            example = _random(batch_size or (4 if "norm" in network else 2), **network)
        elif data is None:
            raise ValueError("a checkpoint needs data to run on; give its name or path after the checkpoint")
        elif network:
            raise ValueError(f"--{next(iter(network))} describes a new network; drop it, or drop the checkpoint")
        else:
            example = _trained(checkpoint, data, reading, batch_size)
    if values:
        if "x" in (given := read_named(values)) and batch_size:
            raise ValueError(f"{values!r} gives the rows, so --batch-size has no use; drop it")
        _overwrite(example, given, values)
    return Example(example.model.to(place), example.loss, example.x.to(place), example.y.to(place), example.mask)


def read_named(path: str) -> dict[str, Any]:
    """Arrays by name, from JSON, from NumPy's .npz, or from a dictionary that torch saved."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"there is no file {path!r}; check the path")
    try:
        if file.suffix.lower() in (".pt", ".pth"):
            content = torch.load(file, map_location="cpu", weights_only=True)
        elif file.suffix.lower() == ".npz":
            with np.load(file, allow_pickle=False) as arrays:
                content = dict(arrays)
        else:
            content = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except Exception as error:  # a damaged file can fail anywhere in its reader
        cause = f" ({error})" if file.suffix.lower() not in (".pt", ".pth", ".npz") else ""
        raise ValueError(
            f'cannot read {path!r}{cause}; give .npz, .pt, or JSON such as {{"0.bias": [0.1, -2]}}'
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f'{path!r} must hold arrays by name, such as {{"0.bias": [0.1, -2]}}')
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]!r} is given twice")
    return dict(pairs)


def _random(
    rows: int,
    sizes: tuple[int, ...] = (3, 4, 2),
    activation: str = "relu",
    dropout: float = 0.0,
    norm: str | None = None,
    loss: str = "",
) -> Example:
    if len(sizes) == 2 and (activation != "relu" or dropout or norm):
        warnings.warn("--activation, --dropout and --norm have no effect, as --sizes has no hidden layer", stacklevel=2)
    require_memory(64 * rows * sum(sizes), f"{rows:,} rows of this network", "lower --batch-size or --sizes")
    model, outputs = MLP(sizes, activation, dropout, norm).double(), sizes[-1]
    judge = losses.trainable(loss or ("logistic" if outputs == 1 else "cross_entropy"))
    x, y = torch.randn(rows, sizes[0], dtype=torch.float64), torch.randn(rows, outputs, dtype=torch.float64)
    if max(sizes) <= ON_PAPER:
        for tensor in (x, y, *(nn.init.uniform_(p, -1, 1).data for p in model.parameters())):
            tensor.round_(decimals=1)
    if not isinstance(judge, losses.MSELoss):
        y = torch.randperm(rows + outputs)[:rows] % (
            max(outputs, 2) if isinstance(judge, losses.MarginLoss) else outputs
        )
    return Example(model, judge, x, y)


def _trained(checkpoint: str, data: str, reading: Reading, rows: int | None) -> Example:
    predictor = load(checkpoint)
    predictor.model.double()
    examples = predictor.read(data, reading)
    chosen = torch.randperm(len(examples.x))[: rows or (4 if examples.clouds else 32)]
    x, *mask = predictor.inputs(predictor.rows(examples.x)[chosen])
    y = predictor.targets.encode(np.asarray(examples.y))[chosen]
    return Example(predictor.model, losses.trainable(predictor.loss), x, y, *mask)


def _overwrite(example: Example, values: dict[str, Any], path: str) -> None:
    parameters = dict(example.model.named_parameters())
    if ("x" in values) != ("y" in values):
        raise ValueError(f"{path!r} must give both x and y, or neither")
    for name, given in values.items():
        if name not in ("x", "y", *parameters):
            raise ValueError(f"{path!r} has the unknown name {name!r}; use x, y, {', '.join(parameters)}")
        value = require_finite(name, as_tensor(name, [given] if isinstance(given, int | float) else given))
        if name == "x":
            example.x, example.mask = torch.atleast_2d(value.double()), None
        elif name == "y":
            example.y = value
        elif value.shape != parameters[name].shape:
            raise ValueError(
                f"{name} must have the shape {tuple(parameters[name].shape)}, got {tuple(value.shape)}; "
                "a weight has one row per output, and --sizes gives the layers' widths"
            )
        else:
            parameters[name].data = value.double()
    if (
        isinstance(example.loss, losses.MSELoss)
        and example.y.numel() == len(example.x) * list(parameters.values())[-1].shape[0]
    ):
        example.y = example.y.reshape(len(example.x), -1)  # as one row, or one output, is written on paper
