"""Matrix products without autograd, each through the library that is fastest for it."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

Call = Callable[[], object]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·weightᵀ + bias: (..., k) and (m, k) -> (..., m)."""
    rows = x.reshape(1, -1, x.shape[-1])
    if x.dtype == weight.dtype and _suits_onednn(rows, weight.mT[None]) and not torch.is_autocast_enabled("cpu"):
        return _onednn_linear(rows[0], weight, bias).view(*x.shape[:-1], -1)
    return torch.nn.functional.linear(x, weight, bias)


def bind_product(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> list[Call]:
    """The calls that set out = a @ b + bias, for each member: (M, n, k) @ (M, k, m) + (M, m) -> (M, n, m)."""
    biases = [None] * len(a) if bias is None else list(bias)
    if _suits_onednn(a, b):
        return [partial(_onednn, *operands) for operands in zip(a, b.mT, biases, out, strict=True)]
    if len(a) == 1:
        add = partial(torch.mm) if bias is None else partial(torch.addmm, bias[0])
        return [partial(add, a[0], b[0], out=out[0])]
    add = partial(torch.bmm) if bias is None else partial(torch.baddbmm, bias[:, None])
    return [partial(add, a, b, out=out)]


def _onednn(a: Tensor, b_transposed: Tensor, bias: Tensor | None, out: Tensor) -> None:
    out.copy_(_onednn_linear(a, b_transposed, bias))


def _onednn_linear(a: Tensor, b_transposed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(a, b_transposed, bias, "none", [], "")


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    """Whether the product repays oneDNN's set-up, and the copy it makes of a transposed first operand."""
    if a.device.type != "cpu" or a.dtype != torch.float32 or not (torch.backends.mkldnn.enabled and _mkl_is_slow()):
        return False
    (n, k), m = a.shape[1:], b.shape[2]
    return n * k * m >= 3_000_000 and min(n, k) >= 32 and m >= (32 if a.stride(2) == 1 else 256)


@cache
def _mkl_is_slow() -> bool:
    """On AMD processors with AVX-512, torch's usual library (MKL) runs at half the speed of its other one."""
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    )
