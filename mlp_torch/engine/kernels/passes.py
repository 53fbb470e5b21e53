"""The forward and backward pass: a kernel per hidden layer each way, and one for the head.

Unfused, a layer's gather, product, bias, activation, mask and multiplication each read and write the whole batch.
Here the forward kernel writes the activations and their slopes ∂a/∂z once, and the backward kernel reads the slopes
once, so it needs to know neither the activation nor the mask.

`m` indexes a tile's rows, `n` its columns and `k` the sum. Each member has a row of P parameters and one of H
activations, laid out alike for `a`, `slope` and `grad`; pointers arrive aimed at the layer's place in the first row.
Every kernel takes `slot`, the step's place in its chunk.
`slot` and `batch` are not specialised on, so every step runs the same binary.
"""

import triton
import triton.language as tl

from mlp_torch.engine.kernels.tiles import load_tile, store_tile


@triton.jit
def _linear(
    x: tl.tensor, rows: tl.tensor, first_row: tl.tensor, weight: tl.tensor, bias: tl.tensor, member: tl.tensor,
    m: tl.tensor, ok: tl.tensor, n: tl.tensor,
    I: tl.constexpr, O: tl.constexpr, P: tl.constexpr, H: tl.constexpr, GATHER: tl.constexpr, BIAS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of z = x·Wᵀ + b. The first layer gathers its rows from the data."""
    if GATHER:
        source = tl.load(rows + first_row + m, ok, 0)
    else:
        source = m
        x += member * H
    weight += member * P
    z = tl.zeros((BM, BN), tl.float32)
    for start in range(0, I, BK):
        k = start + tl.arange(0, BK)
        w = tl.load(weight + n[None, :] * I + k[:, None], (n[None, :] < O) & (k[:, None] < I), 0.0)
        z = tl.dot(load_tile(x, source, ok, k, I), w, z, input_precision=PRECISION)
    if BIAS:
        z += tl.load(bias + member * P + n, n < O, 0.0)[None, :]
    return z


@triton.jit
def _activate(
    z: tl.tensor, key: tl.tensor, offsets: tl.tensor, rate: tl.tensor,
    VALUE: tl.constexpr, BACKWARD: tl.constexpr, OPTION: tl.constexpr, DROPOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """a and ∂a/∂z, dropout included. The mask is a function of the step's key and the place in the batch."""
    if DROPOUT:
        mask = tl.where(tl.rand(tl.load(key), offsets) < rate, 0.0, 1 / (1 - rate))
    else:
        mask = tl.full(z.shape, 1.0, tl.float32)
    if OPTION is None:
        a, slope = VALUE(z), BACKWARD(z, mask)
    else:
        a, slope = VALUE(z, OPTION), BACKWARD(z, mask, OPTION)
    return a * mask, slope


@triton.jit(do_not_specialize=["slot", "batch"])
def forward(
    x: tl.tensor, rows: tl.tensor, weight: tl.tensor, bias: tl.tensor, keys: tl.tensor, rate: tl.tensor,
    slot: tl.tensor, batch: tl.tensor, a_out: tl.tensor, slope_out: tl.tensor,
    I: tl.constexpr, O: tl.constexpr, P: tl.constexpr, H: tl.constexpr, GATHER: tl.constexpr, BIAS: tl.constexpr,
    VALUE: tl.constexpr, BACKWARD: tl.constexpr, OPTION: tl.constexpr, DROPOUT: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One hidden layer. The grid is (tiles of rows, tiles of outputs, members)."""
    member = tl.program_id(2).to(tl.int64)
    turn = slot * tl.num_programs(2) + member  # this member's batch among the chunk's
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    ok = m < batch
    z = _linear(x, rows, turn * batch, weight, bias, member, m, ok, n, I, O, P, H, GATHER, BIAS, BM, BN, BK, PRECISION)
    a, slope = _activate(z, keys + turn, m[:, None] * O + n[None, :], rate, VALUE, BACKWARD, OPTION, DROPOUT)
    store_tile(a_out + member * H, m, ok, n, a, O)
    store_tile(slope_out + member * H, m, ok, n, slope, O)


@triton.jit(do_not_specialize=["slot", "batch"])
def head(
    x: tl.tensor, rows: tl.tensor, weight: tl.tensor, bias: tl.tensor, keys: tl.tensor, rate: tl.tensor,
    slot: tl.tensor, batch: tl.tensor, scores: tl.tensor, targets: tl.tensor, weights: tl.tensor, grad_out: tl.tensor,
    slope_in: tl.tensor, grad_in: tl.tensor,
    I: tl.constexpr, O: tl.constexpr, P: tl.constexpr, H: tl.constexpr, GATHER: tl.constexpr, BIAS: tl.constexpr,
    VALUE: tl.constexpr, BACKWARD: tl.constexpr, OPTION: tl.constexpr, DROPOUT: tl.constexpr, LOSS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The last layer, the loss's gradient and the last hidden layer's. The grid is (tiles of rows, members)."""
    member = tl.program_id(1).to(tl.int64)
    turn = slot * tl.num_programs(1) + member
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.arange(0, BN)  # whole rows, which a softmax needs
    ok, here = m < batch, turn * batch * O
    y, scale = load_tile(targets + here, m, ok, n, O), load_tile(weights + here, m, ok, n, O)
    z = _linear(x, rows, turn * batch, weight, bias, member, m, ok, n, I, O, P, H, GATHER, BIAS, BM, BN, BK, PRECISION)
    s, slope = _activate(z, keys + turn, m[:, None] * O + n[None, :], rate, VALUE, BACKWARD, OPTION, DROPOUT)
    store_tile(scores + here, m, ok, n, s, O)
    real = n[None, :] < O  # the tile's spare columns must take no probability and pass no gradient
    grad_z = tl.where(real, LOSS(tl.where(real, s, float("-inf")), y) * scale * slope, 0.0)
    store_tile(grad_out + member * H, m, ok, n, grad_z, O)
    if not GATHER:  # there is a hidden layer before this one
        for start in range(0, I, BK):
            k = start + tl.arange(0, BK)
            grad_a = tl.dot(grad_z, load_tile(weight + member * P, n, n < O, k, I), input_precision=PRECISION)
            store_tile(grad_in + member * H, m, ok, k, grad_a * load_tile(slope_in + member * H, m, ok, k, I), I)


@triton.jit(do_not_specialize=["slot", "batch"])
def backward(
    grad_out: tl.tensor, weight: tl.tensor, slope_in: tl.tensor, grad_in: tl.tensor, slot: tl.tensor, batch: tl.tensor,
    I: tl.constexpr, O: tl.constexpr, P: tl.constexpr, H: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """From one hidden layer's ∂L/∂z to the one before's. The grid is (tiles of rows, tiles of inputs, members)."""
    member = tl.program_id(2).to(tl.int64)
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    ok = m < batch
    slope = load_tile(slope_in + member * H, m, ok, n, I)
    grad_a = tl.zeros((BM, BN), tl.float32)
    for start in range(0, O, BK):
        k = start + tl.arange(0, BK)
        grad_z, w = load_tile(grad_out + member * H, m, ok, k, O), load_tile(weight + member * P, k, k < O, n, I)
        grad_a = tl.dot(grad_z, w, grad_a, input_precision=PRECISION)
    store_tile(grad_in + member * H, m, ok, n, grad_a * slope, I)
