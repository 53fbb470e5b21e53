"""Finds out whether a loss without a rule broadcasts the scores against the targets.

Scores of (n, 1) and targets of (n,) then meet as an n×n table, and the model learns only the targets' mean.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

ELEMENTWISE = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "pow", "maximum", "minimum", "where", "xlogy", "lerp"),
    *("subtract", "multiply", "divide", "true_divide", "gt", "ge", "lt", "le", "eq", "ne", "broadcast_tensors"),
}
BY_CLASS = {"nll_loss", "multi_margin_loss", "ctc_loss", "cosine_embedding_loss", "gaussian_nll_loss"}


class _BroadcastError(Exception):
    pass


class _Tracing(TorchFunctionMode):
    """Follows which tensors come from the scores and which from the targets, up to where the two meet."""

    def __init__(self, scores: Tensor, target: Tensor) -> None:
        super().__init__()
        self.target, self.sources = target, {scores: {"scores"}, target: {"target"}}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf in self.sources]
        s, y = (next((t for t in given if self.sources[t] == {name}), None) for name in ("scores", "target"))
        if (
            s is not None
            and y is not None
            and s.shape != y.shape
            and len(self.target) > 1
            and self._broadcasts(func.__name__, s, y)
        ):
            raise _BroadcastError
        result = func(*args, **kwargs or {})
        for made in tree_leaves(result) if given else ():
            if isinstance(made, Tensor) and made.ndim:
                self.sources[made] = set().union(*(self.sources[tensor] for tensor in given))
        return result

    def _broadcasts(self, name: str, s: Tensor, y: Tensor) -> bool:
        if (name.endswith("_loss") or name == "kl_div") and name not in BY_CLASS:  # torch's own take equal shapes
            return True
        if name.strip("_") not in ELEMENTWISE and name != "gaussian_nll_loss":
            return False
        # A loss of the user's may hold one target against several scores, as for quantiles, or compare pairs of rows.
        size = torch.broadcast_shapes(s.shape, y.shape).numel()
        return size > s.numel() and (size > y.numel() or y.shape == self.target.shape)


def shape_fault(loss: nn.Module, scores: Tensor, target: Tensor) -> str | None:
    """Why the loss cannot take a target of that shape, if it cannot."""
    try:
        with torch.no_grad(), _Tracing(scores := scores.detach(), target):
            loss(scores, target)
    except _BroadcastError:
        return "it would broadcast the one against the other"
    except (RuntimeError, ValueError, IndexError) as error:
        return str(error)
    return None
