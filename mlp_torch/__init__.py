"""Multilayer perceptrons for PyTorch, trained on a hand-derived backward pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlp_torch import losses
    from mlp_torch.backprop import ManualBackward, Rule, backpropagate, register_rule
    from mlp_torch.engine.course import DivergedError
    from mlp_torch.ensemble import Ensemble
    from mlp_torch.explain import check_gradients, draw, plots
    from mlp_torch.lightning.fitting import fit
    from mlp_torch.lightning.tables import fit_table
    from mlp_torch.masked import MaskedMaxPool
    from mlp_torch.mlp import MLP, count_parameters
    from mlp_torch.pointnet import PointNet
    from mlp_torch.predictor import load

__all__ = [
    "MLP",
    "DivergedError",
    "Ensemble",
    "ManualBackward",
    "MaskedMaxPool",
    "PointNet",
    "Rule",
    "backpropagate",
    "check_gradients",
    "count_parameters",
    "draw",
    "fit",
    "fit_table",
    "load",
    "losses",
    "plots",
    "register_rule",
]

# Each name is imported on first use, so `MLP` does not wait for Lightning, nor `--help` for torch.
_HOMES = {
    "MLP": "mlp",
    "DivergedError": "engine.course",
    "Ensemble": "ensemble",
    "ManualBackward": "backprop",
    "MaskedMaxPool": "masked",
    "PointNet": "pointnet",
    "Rule": "backprop",
    "backpropagate": "backprop",
    "check_gradients": "explain",
    "count_parameters": "mlp",
    "draw": "explain",
    "fit": "lightning.fitting",
    "fit_table": "lightning.tables",
    "load": "predictor",
    "register_rule": "backprop",
}
_MODULES = {"losses": "losses", "plots": "explain.plots"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"mlp_torch.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"mlp_torch.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mlp_torch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
