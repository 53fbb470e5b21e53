"""The rules of batch norm and layer norm. The two differ only in the axes that their statistics are taken over."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from mlp_torch.backprop.rule import StockRule
from mlp_torch.masked import MaskedBatchNorm, real_points, track, uses_batch


class Normalised(NamedTuple):
    """What the backward pass needs of the forward one."""

    unit: Tensor  # ẑ
    inverse: Tensor  # 1/σ
    gain: Tensor | None  # γ, shaped to broadcast
    shape: list[int]  # that shape
    axes: list[int]  # those that μ and σ were taken over; none if they are constants
    real: Tensor | None  # 1 on the values that they were taken from, and 0 on padding
    values: Tensor | int  # m
    dtype: torch.dtype


class NormRule(StockRule):
    """n = γ·ẑ + β, where ẑ = (z − μ)/σ, μ is the mean of m values and σ² their variance plus ε.

    One z_j moves its own ẑ directly, and every ẑ_i through ∂μ/∂z_j = 1/m and ∂σ/∂z_j = ẑ_j/m. So
    ∂ẑ_i/∂z_j = ([i = j] − 1/m − ẑ_i·ẑ_j/m)/σ, and summing against g = ∂L/∂ẑ = γ·grad_n leaves
    (g_j − mean g − ẑ_j·mean(g·ẑ))/σ. With running statistics μ and σ are constants, and only g/σ remains.
    """

    forward_text = "n = γ·ẑ + β with ẑ = (z − μ)/σ"
    backward_text = "∂z = (g − mean g − ẑ·mean(g·ẑ))/σ with g = γ·∂n"
    parameter_text: ClassVar = {"weight": ("γ", "∂γ = Σ ∂n·ẑ"), "bias": ("β", "∂β = Σ ∂n")}

    def backward(self, layer: Any, saved: Normalised, grad_n: Tensor) -> Tensor:
        unit, inverse, gain, _, axes, real, count, dtype = saved
        g = _times(_times(grad_n.to(unit.dtype), gain), real)
        if not axes:
            return (g * inverse).to(dtype)
        grad_z = g * unit  # from here on in place, as a new tensor costs more than the arithmetic
        through_mean, through_spread = g.sum(axes, keepdim=True) / count, grad_z.sum(axes, keepdim=True) / count
        torch.sub(g, through_mean, out=grad_z).addcmul_(unit, through_spread, value=-1).mul_(inverse)
        return (grad_z if real is None else grad_z.mul_(real)).to(dtype)

    def parameter_gradients(self, layer: Any, saved: Normalised, grad_n: Tensor) -> dict[str, Tensor]:
        """Each γ and β is shared by many values, whose gradients add up."""
        terms = {"weight": grad_n * saved.unit, "bias": grad_n.to(saved.unit.dtype)}
        return {name: terms[name].sum_to_size(saved.shape).view(p.shape) for name, p in layer.named_parameters()}


class LayerNormRule(NormRule):
    """Each row by its own statistics."""

    def forward(self, layer: nn.LayerNorm, z: Tensor) -> tuple[Tensor, Normalised]:
        shape = list(layer.normalized_shape)
        if list(z.shape[-len(shape) :]) != shape:
            raise ValueError(f"{layer} needs an input that ends in the shape {tuple(shape)}, got {tuple(z.shape)}")
        axes, count = list(range(-len(shape), 0)), torch.Size(shape).numel()
        centred, _, variance = _moments(z, axes, None, count)
        return _normalised(layer, centred, variance, shape, axes, None, count, z.dtype)


class BatchNormRule(NormRule):
    """Each channel by its statistics over the batch, which in training also move the running ones."""

    def forward(self, layer: nn.BatchNorm1d, z: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Normalised]:
        channels = 2 if isinstance(layer, MaskedBatchNorm) else 1
        if not channels < z.ndim <= 3 or z.shape[channels] != layer.num_features:
            raise ValueError(f"{layer} needs {layer.num_features} channels on axis {channels}, got {tuple(z.shape)}")
        shape = [layer.num_features if axis == channels else 1 for axis in range(z.ndim)]
        if not uses_batch(layer):
            mean, variance = (_wide(t).view(shape) for t in (layer.running_mean, layer.running_var) if t is not None)
            return _normalised(layer, z - mean, variance, shape, [], None, 1, z.dtype)
        axes, values = [axis for axis in range(z.ndim) if axis != channels], z.numel() // layer.num_features
        if values < 2 and mask is None:
            raise ValueError(f"{layer} needs at least two rows in training, got {tuple(z.shape)}; call model.eval()")
        real = None if mask is None else _wide(real_points(z, mask).to(z.dtype))
        count = _wide(z.new_ones(())) * values if real is None else real.sum().clamp(min=1)
        centred, mean, variance = _moments(z, axes, real, count)
        track(layer, mean, variance, count)
        return _normalised(layer, centred, variance, shape, axes, real, count, z.dtype)

    def text(self, layer: nn.BatchNorm1d) -> tuple[str, str]:
        return super().text(layer) if uses_batch(layer) else (f"{self.forward_text}, running μ and σ", "∂z = γ·∂n/σ")


def _moments(z: Tensor, axes: list[int], real: Tensor | None, count: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    """z − μ, μ and the variance."""
    mean = _times(z := _wide(z), real).sum(axes, keepdim=True) / count
    centred = _times(z - mean, real)
    return centred, mean, (centred * centred).sum(axes, keepdim=True) / count


def _normalised(
    layer: Any, centred: Tensor, variance: Tensor, shape: list[int], *rest: Any
) -> tuple[Tensor, Normalised]:
    inverse = (variance + layer.eps).rsqrt()
    gain = None if layer.weight is None else layer.weight.view(shape)
    saved = Normalised(centred.mul_(inverse), inverse, gain, shape, *rest)
    if layer.bias is None:
        return _times(saved.unit, gain).to(saved.dtype, copy=gain is None), saved
    return torch.addcmul(layer.bias.view(shape), saved.unit, layer.weight.view(shape)).to(saved.dtype), saved


def _times(values: Tensor, factor: Tensor | None) -> Tensor:
    return values if factor is None else values * factor


def _wide(values: Tensor) -> Tensor:
    """Statistics need at least float32, also under autocast."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


NORM_RULES: dict[type[nn.Module], StockRule] = {
    nn.LayerNorm: LayerNormRule(),
    nn.BatchNorm1d: BatchNormRule(),
    MaskedBatchNorm: BatchNormRule(),
}
