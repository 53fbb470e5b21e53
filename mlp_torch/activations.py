"""The activations, each with its derivative under its formula.

`z` is the pre-activation, `a` the activation and `grad_a` is ∂L/∂a; `backward` returns ∂L/∂z. The GPU kernels are
compiled from these same functions, so they use only arithmetic and the `torch.` names in engine/kernels/ops.py.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


class Activation:
    """An elementwise function, its derivative, and the stock torch layer that it describes."""

    layer: ClassVar[type[nn.Module]]
    variant: ClassVar[dict[str, Any]] = {}  # the layer's arguments that select this formula
    option: ClassVar[str | None] = None  # the layer's attribute that both formulas take as their last argument
    rising: ClassVar[bool] = False  # True promises that the slope is never negative
    forward_text: ClassVar[str]
    backward_text: ClassVar[str]
    value: ClassVar[Callable[..., Tensor]]
    backward: ClassVar[Callable[..., Tensor]]

    @classmethod
    def module(cls) -> nn.Module:
        return cls.layer(**cls.variant)

    @classmethod
    def rises(cls, *option: float) -> bool:
        """Whether a larger z never gives a smaller a."""
        return cls.rising

    @classmethod
    def in_place(cls, z: Tensor, slope: Tensor, *option: float) -> None:
        """Turn `z` into a and write ∂a/∂z into `slope`, after which the backward pass is one multiplication.

        Training uses this. An activation may replace it with fewer passes over memory, and a test compares the two.
        """
        slope.copy_(cls.backward(z, slope.fill_(1), *option))
        z.copy_(cls.value(z, *option))


class ReLU(Activation):
    """a = max(0, z). The gradient passes where z > 0; at the corner the flat side wins."""

    layer = nn.ReLU
    rising = True
    forward_text = "a = max(0, z)"
    backward_text = "∂z = ∂a · [z > 0]"

    @staticmethod
    def value(z: Tensor) -> Tensor:
        return torch.where(z <= 0, 0.0, z)

    @staticmethod
    def backward(z: Tensor, grad_a: Tensor) -> Tensor:
        return torch.where(z <= 0, 0.0, grad_a)

    @classmethod
    def in_place(cls, z: Tensor, slope: Tensor, *option: float) -> None:
        torch.sign(z.relu_(), out=slope)  # several times faster than `where` on a CPU


class LeakyReLU(Activation):
    """a = z where z > 0 and k·z elsewhere, so the slope is 1 or k. At the corner it is k."""

    layer = nn.LeakyReLU
    option = "negative_slope"
    forward_text = "a = z if z > 0 else k·z"
    backward_text = "∂z = ∂a · (1 if z > 0 else k)"

    @staticmethod
    def value(z: Tensor, k: float) -> Tensor:
        return torch.where(z > 0, z, z * k)

    @staticmethod
    def backward(z: Tensor, grad_a: Tensor, k: float) -> Tensor:
        return torch.where(z > 0, grad_a, grad_a * k)

    @classmethod
    def rises(cls, *option: float) -> bool:
        return option[0] >= 0

    @classmethod
    def in_place(cls, z: Tensor, slope: Tensor, *option: float) -> None:
        z.mul_(torch.gt(z, 0, out=slope).mul_(1 - option[0]).add_(option[0]))


class Sigmoid(Activation):
    """a = σ(z) = 1 / (1 + e^−z). Then ∂a/∂z = e^−z / (1 + e^−z)² = a(1 − a)."""

    layer = nn.Sigmoid
    rising = True
    forward_text = "a = σ(z)"
    backward_text = "∂z = ∂a · a(1 − a)"

    @staticmethod
    def value(z: Tensor) -> Tensor:
        return torch.sigmoid(z)

    @staticmethod
    def backward(z: Tensor, grad_a: Tensor) -> Tensor:
        a = torch.sigmoid(z)
        return grad_a * a * (1 - a)

    @classmethod
    def in_place(cls, z: Tensor, slope: Tensor, *option: float) -> None:
        torch.addcmul(z.sigmoid_(), z, z, value=-1, out=slope)


class Tanh(Activation):
    """a = sinh z / cosh z. The quotient rule gives ∂a/∂z = (cosh² z − sinh² z) / cosh² z = 1 − a²."""

    layer = nn.Tanh
    rising = True
    forward_text = "a = tanh(z)"
    backward_text = "∂z = ∂a · (1 − a²)"

    @staticmethod
    def value(z: Tensor) -> Tensor:
        return torch.tanh(z)

    @staticmethod
    def backward(z: Tensor, grad_a: Tensor) -> Tensor:
        a = torch.tanh(z)
        return grad_a * (1 - a * a)

    @classmethod
    def in_place(cls, z: Tensor, slope: Tensor, *option: float) -> None:
        slope.fill_(1).addcmul_(z.tanh_(), z, value=-1)


class GELU(Activation):
    """a = z·Φ(z), with Φ the normal distribution function. As Φ' is the density φ, ∂a/∂z = Φ(z) + z·φ(z)."""

    layer = nn.GELU
    variant: ClassVar = {"approximate": "none"}
    forward_text = "a = z·Φ(z)"
    backward_text = "∂z = ∂a · (Φ(z) + z·φ(z))"

    @staticmethod
    def value(z: Tensor) -> Tensor:
        return z * 0.5 * (1 + torch.erf(z * 0.7071067811865476))  # 1/√2

    @staticmethod
    def backward(z: Tensor, grad_a: Tensor) -> Tensor:
        distribution = 0.5 * (1 + torch.erf(z * 0.7071067811865476))
        density = torch.exp(-0.5 * z * z) * 0.3989422804014327  # 1/√(2π)
        return grad_a * (distribution + z * density)

    @classmethod
    def in_place(cls, z: Tensor, slope: Tensor, *option: float) -> None:
        distribution = (z * 0.5**0.5).erf_().add_(1).mul_(0.5)
        torch.mul(z, z, out=slope).mul_(-0.5).exp_()
        torch.addcmul(distribution, z, slope, value=(2 * torch.pi) ** -0.5, out=slope)
        z.mul_(distribution)


class TanhGELU(Activation):
    """a = z(1 + t)/2 with t = tanh u and u = √(2/π)·(z + 0.044715z³). So ∂a/∂z = (1 + t + z(1 − t²)u')/2."""

    layer = nn.GELU
    variant: ClassVar = {"approximate": "tanh"}
    forward_text = "a = z(1 + tanh u)/2"
    backward_text = "∂z = ∂a · (1 + tanh u + z(1 − tanh² u)u′)/2"

    @staticmethod
    def value(z: Tensor) -> Tensor:
        return z * 0.5 * (1 + torch.tanh(0.7978845608028654 * (z + 0.044715 * z * z * z)))

    @staticmethod
    def backward(z: Tensor, grad_a: Tensor) -> Tensor:
        t = torch.tanh(0.7978845608028654 * (z + 0.044715 * z * z * z))
        slope_u = 0.7978845608028654 * (1 + 3 * 0.044715 * z * z)
        return grad_a * 0.5 * (1 + t + z * (1 - t * t) * slope_u)

    @classmethod
    def in_place(cls, z: Tensor, slope: Tensor, *option: float) -> None:
        gain, cubic = (8 / torch.pi) ** 0.5, 0.044715  # as (1 + tanh u)/2 = σ(2u)
        s = torch.mul(z, z, out=slope).mul(gain * cubic).add_(gain).mul_(z).sigmoid_()
        slope.mul_(3 * gain * cubic).add_(gain).mul_(z.mul_(s)).addcmul_(slope, s, value=-1).add_(s)


class SiLU(Activation):
    """a = z·s with s = σ(z). As s' = s(1 − s), the product rule gives ∂a/∂z = s + z·s(1 − s)."""

    layer = nn.SiLU
    forward_text = "a = z·σ(z)"
    backward_text = "∂z = ∂a · (σ + z·σ(1 − σ))"

    @staticmethod
    def value(z: Tensor) -> Tensor:
        return z * torch.sigmoid(z)

    @staticmethod
    def backward(z: Tensor, grad_a: Tensor) -> Tensor:
        s = torch.sigmoid(z)
        return grad_a * (s + z * s * (1 - s))

    @classmethod
    def in_place(cls, z: Tensor, slope: Tensor, *option: float) -> None:
        z.mul_(torch.sigmoid(z, out=slope))
        slope.addcmul_(z, 1 - slope)


class Identity(Activation):
    """a = z, so the gradient passes unchanged."""

    layer = nn.Identity
    rising = True
    forward_text = "a = z"
    backward_text = "∂z = ∂a"

    @staticmethod
    def value(z: Tensor) -> Tensor:
        return z

    @staticmethod
    def backward(z: Tensor, grad_a: Tensor) -> Tensor:
        return grad_a


ACTIVATIONS: dict[str, type[Activation]] = {
    "relu": ReLU,
    "leaky_relu": LeakyReLU,
    "sigmoid": Sigmoid,
    "tanh": Tanh,
    "gelu": GELU,
    "gelu_tanh": TanhGELU,
    "silu": SiLU,
    "identity": Identity,
}


def activation_of(layer: nn.Module) -> tuple[type[Activation], tuple[float, ...]]:
    """The formulas of a stock layer, and the option to pass them, if they take one.

    >>> formulas, option = activation_of(nn.LeakyReLU(0.2))
    >>> formulas.value(torch.tensor(-5.0), *option)
    tensor(-1.)
    """
    for activation in ACTIVATIONS.values():
        if isinstance(layer, activation.layer) and activation.variant.items() <= vars(layer).items():
            return activation, (getattr(layer, activation.option),) if activation.option else ()
    raise ValueError(f"{layer} is none of the activations {', '.join(ACTIVATIONS)}")
