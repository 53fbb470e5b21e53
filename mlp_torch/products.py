"""Matrix products without autograd, each through the library that is fastest for it."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

Call = Callable[[], object]

NUMPY_MOST = 2**18  # multiplications; up to here NumPy's BLAS starts no threads, which would fight with torch's


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·weightᵀ + bias: (..., k) and (m, k) -> (..., m)."""
    if x.dtype == weight.dtype and x.is_contiguous() and _suits_onednn(x.shape[:-1].numel(), weight.mT):
        return _onednn(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """(..., k) @ (k, m) -> (..., m)."""
    if a.dtype == b.dtype and _suits_onednn(a.shape[:-1].numel(), b, a.is_contiguous()):
        return _onednn(a, b.mT, None)
    return a @ b


def bind_product(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, times: Tensor | None = None
) -> list[Call]:
    """The calls that set out = (a @ b + bias) · times for each member: (M, n, k) @ (M, k, m) + (M, m) -> (M, n, m)."""
    members, n, k = a.shape
    if _suits_onednn(n, b[0], a.stride(2) == 1):
        further = ([None] * members if operand is None else list(operand) for operand in (bias, times))
        return [partial(_onednn_into, *operands) for operands in zip(a, b.mT, out, *further, strict=True)]
    calls: list[Call]
    if members > 1:
        calls = _bind_batched(a, b, out, None if bias is None else bias[:, None])
    elif a.is_cpu and n * k * b.shape[2] <= NUMPY_MOST:  # a call costs a third of torch's
        left, right, result = (a[0], b[0], out[0]) if out.is_contiguous() else (b[0].T, a[0].T, out[0].T)
        calls = [partial(left.numpy().dot, right.numpy(), result.numpy())]
        calls += [] if bias is None else [partial(out[0].add_, bias[0])]
    else:
        add = partial(torch.mm) if bias is None else partial(torch.addmm, bias[0])
        calls = [partial(add, a[0], b[0], out=out[0])]
    return calls if times is None else [*calls, partial(out.mul_, times)]


def _bind_batched(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None) -> list[Call]:
    """On a CPU, torch takes small products in one go only if `out` is contiguous, and else several times as long."""
    if out.is_cpu and not out.is_contiguous():
        if out.mT.is_contiguous():
            return _bind_batched(b.mT, a.mT, out.mT, None if bias is None else bias.mT)
        if out[0].numel() * a.shape[2] <= 4 * NUMPY_MOST:
            return [*_bind_batched(a, b, whole := out.new_empty(out.shape), bias), partial(out.copy_, whole)]
    return [partial(torch.bmm, a, b, out=out) if bias is None else partial(torch.baddbmm, bias, a, b, out=out)]


def bind_row_sum(rows: Tensor, out: Tensor) -> list[Call]:
    """The calls that add up each member's rows: (M, n, m) -> (M, m)."""
    if len(rows) == 1 and rows.is_cpu and rows.numel() <= NUMPY_MOST // 32:
        return bind_product(rows.new_ones(1, 1, rows.shape[1]), rows, out[:, None])
    return [partial(torch.sum, rows, 1, out=out)]


def _onednn(a: Tensor, b_transposed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(_by_rows(a), b_transposed, bias, "none", [], "")


def _by_rows(a: Tensor) -> Tensor:
    """`a.contiguous()`. Shuffling the channels of one pixel is a transposition, and torch's only vectorised one.

    >>> _by_rows(torch.arange(6.0).view(2, 3).T).view(-1)
    tensor([0., 3., 1., 4., 2., 5.])
    """
    if a.ndim != 2 or a.stride() != (1, len(a)):
        return a.contiguous()
    pixel = a.as_strided((1, size := a.numel(), 1, 1), (size, 1, size, size))
    return torch.channel_shuffle(pixel, a.shape[1]).view(a.shape)


def _onednn_into(a: Tensor, b_transposed: Tensor, out: Tensor, bias: Tensor | None, times: Tensor | None) -> None:
    """oneDNN writes to a new tensor, so the multiplication comes free with the copy."""
    product = _onednn(a, b_transposed, bias)
    out.copy_(product) if times is None else torch.mul(product, times, out=out)


def _suits_onednn(n: int, b: Tensor, by_rows: bool = True) -> bool:
    """Whether (n, k) @ b repays oneDNN's set-up, and the copy that it makes of a first operand not stored by rows."""
    k, m = b.shape
    if n * k * m < 1_500_000 * (1 if by_rows else 2) or min(n, k) < 32 or m < (32 if by_rows else 96):
        return False
    usable = b.is_cpu and b.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return usable and bool(torch.backends.mkldnn.enabled) and _mkl_is_slow()


@cache
def _mkl_is_slow() -> bool:
    """On AMD processors with AVX-512, torch's usual library (MKL) runs at half the speed of its other one."""
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    )
