"""Models and losses as plain values, so that a checkpoint can rebuild them without holding any code."""

from typing import Any

import torch
from torch import nn

from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.ensemble import Ensemble
from mlp_torch.losses import TRAINABLE
from mlp_torch.memory import require_memory
from mlp_torch.mlp import MLP
from mlp_torch.pointnet import PointNet

Blueprint = dict[str, Any]

_MODELS: dict[str, type[nn.Module]] = {"MLP": MLP, "PointNet": PointNet}
_LOSSES: dict[str, type[nn.Module]] = {
    **TRAINABLE,
    **{f"nn.{loss.__name__}": loss for loss in LOSS_RULES if loss not in TRAINABLE.values()},
}
_LOSS_ARGUMENTS = ("reduction", "weight", "pos_weight", "label_smoothing", "ignore_index")
_DTYPES = {str(dtype): dtype for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)}


def describe_model(model: nn.Module) -> Blueprint | None:
    """None for a model that is not ours, or whose layers have been changed since it was built."""
    if type(model) is Ensemble:
        members = [describe_model(member) for member in model.members]
        return {"type": "Ensemble", "members": members, "link": model.link} if all(members) else None
    if not isinstance(model, MLP | PointNet) or type(model) not in _MODELS.values():
        return None
    blueprint = {"type": type(model).__name__, "dtype": str(next(model.parameters()).dtype), **model.arguments}
    with torch.device("meta"):
        return blueprint if repr(build_model(blueprint)) == repr(model) else None


def build_model(blueprint: Blueprint) -> nn.Module:
    """The network, ready for its `state_dict`. The caller's random state is left alone."""
    arguments = dict(blueprint)
    if (kind := arguments.pop("type")) == "Ensemble":
        return Ensemble(map(build_model, arguments["members"]), arguments["link"])
    dtype = _DTYPES[arguments.pop("dtype")]
    with torch.random.fork_rng([]):
        return _MODELS[kind](**arguments).to(dtype)


def restored(blueprint: Blueprint, weights: dict[str, torch.Tensor]) -> nn.Module:
    """The network with those weights. Nothing is allocated until they are known to be the ones that it describes."""
    require_weights_for(blueprint, len(weights))
    with torch.device("meta"):
        expected = build_model(blueprint).state_dict()
    for name in expected.keys() | weights.keys():
        if name not in expected or name not in weights or weights[name].shape != expected[name].shape:
            raise ValueError(f"the weights and the layers' sizes disagree at {name!r}")
    require_memory(sum(tensor.nbytes for tensor in expected.values()), "its weights", "load it on a larger machine")
    (model := build_model(blueprint)).load_state_dict(weights)
    return model


def require_weights_for(blueprint: Blueprint, tensors: int) -> None:
    """Refuse a blueprint that declares more layers than there are tensors, before time is spent on building them."""
    waiting, parts, layers = [blueprint], 1, 0
    while waiting:
        part = waiting.pop()
        parts += len(members := part.get("members", []))
        layers += sum(len(sizes) - 1 for name, sizes in part.items() if name.endswith("sizes"))
        if layers > tensors or parts > 4 * tensors:
            raise ValueError(f"it declares more layers than its {tensors:,} tensors of weights can belong to")
        waiting += members


def describe_loss(loss: nn.Module) -> Blueprint | None:
    """None for a loss that has no built-in rule."""
    name = next((name for name, kind in _LOSSES.items() if type(loss) is kind), None)
    values = {key: getattr(loss, key) for key in _LOSS_ARGUMENTS if getattr(loss, key, None) is not None}
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in values.items()}
    return {"type": name, **plain} if name else None


def build_loss(blueprint: Blueprint, dtype: torch.dtype) -> nn.Module:
    arguments = {k: torch.tensor(v, dtype=dtype) if "weight" in k else v for k, v in blueprint.items() if k != "type"}
    return _LOSSES[blueprint["type"]](**arguments)
