"""A predictor's network as the `state_dict` of stock torch layers, with the line of code that builds them."""

import textwrap
from typing import IO, TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.utils import fuse_linear_bn_eval

from mlp_torch.augment import Augment
from mlp_torch.ensemble import Ensemble
from mlp_torch.masked import MaskedBatchNorm, MaskedMaxPool, ZeroPadding

if TYPE_CHECKING:
    from mlp_torch.predictor import Predictor


def write_weights(predictor: "Predictor", file: IO[bytes]) -> dict[str, Any]:
    network = _stock(predictor.model)
    torch.save({name: tensor.detach().to("cpu", copy=True) for name, tensor in network.state_dict().items()}, file)
    return {"python": _source(network)}


def _stock(model: nn.Module) -> nn.Module:
    """The same function in evaluation mode; of an ensemble, its members. A PointNet's takes no mask."""
    if isinstance(model, Ensemble):
        return nn.ModuleList(map(_stock, model.members))
    layers: list[Any] = []
    for layer in (module for module in model.modules() if not isinstance(module, nn.Sequential)):
        if isinstance(layer, MaskedMaxPool):  # on (B, N, C), torch takes B for the channels and pools N to 1
            layers += [nn.AdaptiveMaxPool2d((1, None)), nn.Flatten()]
        elif isinstance(layer, MaskedBatchNorm):
            layers[-1] = fuse_linear_bn_eval(layers[-1], layer)
        elif not isinstance(layer, ZeroPadding | Augment):
            layers.append(layer)
    return nn.Sequential(*layers)


def _source(module: nn.Module) -> str:
    if not isinstance(module, nn.Sequential | nn.ModuleList):
        norm = isinstance(module, nn.BatchNorm1d | nn.LayerNorm)
        return f"nn.{type(module).__name__}({len(module.weight) if norm else module.extra_repr()})"  # type: ignore[arg-type]
    inside = textwrap.indent("".join(f"{_source(child)},\n" for child in module), "    ")
    return f"nn.Sequential(\n{inside})" if isinstance(module, nn.Sequential) else f"nn.ModuleList([\n{inside}])"
