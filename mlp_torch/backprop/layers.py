"""The rules of torch's stock layers. `grad_z` is ∂L/∂z; B counts rows, I inputs and O outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlp_torch.activations import ACTIVATIONS, activation_of
from mlp_torch.backprop.norms import NORM_RULES
from mlp_torch.backprop.points import POINT_RULES
from mlp_torch.backprop.rule import Rule, StockRule

Product = Callable[[Tensor, Tensor], Any]  # the matrix product, or an engine's way to run it on its own buffers


def input_gradient(weight: Tensor, grad_z: Tensor, product: Product = torch.matmul) -> Any:
    """Input i reaches every output o through weight[o, i], so it collects Σ_o grad_z[o] · weight[o, i]."""
    return product(grad_z, weight)  # (B, O) @ (O, I) -> (B, I)


def weight_gradient(x: Tensor, grad_z: Tensor, product: Product = torch.matmul) -> Any:
    """weight[o, i] multiplies x[i] on its way to output o in every row, so it collects Σ_rows grad_z[o] · x[i]."""
    return product(grad_z.mT, x)  # (O, B) @ (B, I) -> (O, I)


def bias_gradient(grad_z: Tensor, row_sum: Callable[[Tensor], Any] = lambda rows: rows.sum(-2)) -> Any:
    """Every row shares the bias, so the rows' gradients add up: (B, O) -> (O,).

    >>> bias_gradient(torch.ones(3, 2))
    tensor([3., 3.])
    """
    return row_sum(grad_z)


def require_inputs(layer: nn.Linear, x: Tensor) -> None:
    if x.shape[-1:] != (layer.in_features,):
        raise ValueError(f"{layer} needs {layer.in_features} values per row, got an input of {tuple(x.shape)}")


class LinearRule(StockRule):
    """Training passes it faster ways to compute the same products."""

    # For drawings: the two steps that it is shown as, each with its formula and the gradients of its two operands.
    product_text = ("u = x·Wᵀ", "∂x = ∂u·W", "∂W = ∂uᵀ·x")
    bias_text = ("z = u + b", "∂u = ∂z", "∂b = Σ ∂z")
    forward_text = "z = x·Wᵀ + b"
    backward_text = "∂x = ∂z·W, ∂W = ∂zᵀ·x, ∂b = Σ ∂z"

    def __init__(self, linear: Callable[..., Tensor] = functional.linear, product: Product = torch.matmul) -> None:
        self.linear, self.product = linear, product

    def forward(self, layer: nn.Linear, x: Tensor) -> tuple[Tensor, Any]:
        require_inputs(layer, x)
        return self.linear(x, layer.weight, layer.bias), (x, layer.weight)

    def backward(self, layer: nn.Linear, saved: Any, grad_z: Tensor) -> Tensor:
        _, weight = saved
        return input_gradient(weight, grad_z, self.product)

    def parameter_gradients(self, layer: nn.Linear, saved: Any, grad_z: Tensor) -> dict[str, Tensor]:
        x, _ = saved
        if x.ndim != 2:  # leading axes are rows
            x, grad_z = x.reshape(-1, layer.in_features), grad_z.reshape(-1, layer.out_features)
        grads = {"weight": weight_gradient(x, grad_z, self.product)}
        if layer.bias is not None:
            grads["bias"] = bias_gradient(grad_z)
        return grads


class ActivationRule(StockRule):
    """Applies the formulas in activations.py."""

    def forward(self, layer: nn.Module, z: Tensor) -> tuple[Tensor, Any]:
        activation, option = activation_of(layer)
        return activation.value(z, *option), z

    def backward(self, layer: nn.Module, z: Tensor, grad_a: Tensor) -> Tensor:
        activation, option = activation_of(layer)
        return activation.backward(z, grad_a, *option)

    def text(self, layer: nn.Module) -> tuple[str, str]:
        activation, _ = activation_of(layer)
        return activation.forward_text, activation.backward_text


class SoftmaxRule(StockRule):
    """p = e^z / Σ e^z, so ∂p_k/∂z_j = p_k([k = j] − p_j). Summing against grad_p gives p_j(grad_p_j − Σ grad_p·p)."""

    forward_text = "p = e^z / Σ e^z"
    backward_text = "∂z = p · (∂p − Σ ∂p·p)"

    def forward(self, layer: nn.Softmax, z: Tensor) -> tuple[Tensor, Any]:
        p = torch.softmax(z, _softmax_axis(layer, z))
        return p, p

    def backward(self, layer: nn.Softmax, p: Tensor, grad_p: Tensor) -> Tensor:
        return p * (grad_p - (grad_p * p).sum(_softmax_axis(layer, p), keepdim=True))


class LogSoftmaxRule(StockRule):
    """l = z − ln Σ e^z, so ∂l_k/∂z_j = [k = j] − p_j with p = e^l. Summing gives grad_l_j − p_j·Σ grad_l."""

    forward_text = "l = z − ln Σ e^z"
    backward_text = "∂z = ∂l − e^l · Σ ∂l"

    def forward(self, layer: nn.LogSoftmax, z: Tensor) -> tuple[Tensor, Any]:
        log_p = torch.log_softmax(z, _softmax_axis(layer, z))
        return log_p, log_p

    def backward(self, layer: nn.LogSoftmax, log_p: Tensor, grad_l: Tensor) -> Tensor:
        return grad_l - log_p.exp() * grad_l.sum(_softmax_axis(layer, log_p), keepdim=True)


def _softmax_axis(layer: nn.Softmax | nn.LogSoftmax, z: Tensor) -> int:
    if layer.dim is None:  # torch's own choice when none is given
        return 0 if z.ndim in (0, 1, 3) else 1
    return layer.dim


class DropoutRule(StockRule):
    """d = x·mask, where the mask is 0 with probability p and 1/(1 − p) otherwise. The gradient takes the same mask."""

    forward_text = "d = x · mask"
    backward_text = "∂x = ∂d · mask"

    def forward(self, layer: nn.Dropout, x: Tensor) -> tuple[Tensor, Any]:
        # Drawn as the layer draws it, so that one seed gives autograd and this rule the same mask.
        mask = functional.dropout(torch.ones_like(x), layer.p, layer.training, layer.inplace)
        return x * mask, mask

    def backward(self, layer: nn.Dropout, mask: Tensor, grad_d: Tensor) -> Tensor:
        return grad_d * mask


class FlattenRule(StockRule):
    """The numbers are only rearranged, so the gradient is arranged back."""

    forward_text = "f = flatten(x)"
    backward_text = "∂x = unflatten(∂f)"

    def forward(self, layer: nn.Flatten, x: Tensor) -> tuple[Tensor, Any]:
        return x.flatten(layer.start_dim, layer.end_dim), list(x.shape)

    def backward(self, layer: nn.Flatten, shape: list[int], grad_a: Tensor) -> Tensor:
        return grad_a.reshape(shape)


LAYER_RULES: dict[type[nn.Module], Rule] = {
    nn.Linear: LinearRule(),
    **{activation.layer: ActivationRule() for activation in ACTIVATIONS.values()},
    nn.Softmax: SoftmaxRule(),
    nn.LogSoftmax: LogSoftmaxRule(),
    nn.Dropout: DropoutRule(),
    nn.Flatten: FlattenRule(),
    **NORM_RULES,
    **POINT_RULES,
}
