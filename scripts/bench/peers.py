"""Other ways to train the same network, each set up for speed. None of them imports Lightning."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bench.work import Timer, Work
from mlp_torch.engine.capture import captured
from mlp_torch.runtime import isolated

RATE, DECAY, BETAS, EPSILON = 1e-3, 0.01, (0.9, 0.999), 1e-8


def plain_loop(work: Work, graph: bool = False) -> Timer:
    model, (x, y) = work.model(), work.data()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True, capturable=graph)

    def step(rows: Tensor) -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(x.index_select(0, rows)), y.index_select(0, rows)).backward()
        optimizer.step()

    return _epochs(work, step, graph)


def plain_loop_on_one_thread(work: Work) -> Timer:
    run = plain_loop(work)

    def on_one_thread(epochs: int) -> list[float]:
        with isolated(torch.device("cpu"), one_thread=True):
            return run(epochs)

    return on_one_thread


def compiled(work: Work) -> Timer:
    """Gathering, gradient and AdamW as one compiled function, with the members under `vmap`; on a GPU, in a graph."""
    model, (x, y) = work.model(), work.data()
    members = (work.members,) if work.members > 1 else ()
    weights = {name: p.detach().expand(*members, *p.shape).clone() for name, p in model.named_parameters()}
    moments = {name: (torch.zeros_like(p), torch.zeros_like(p)) for name, p in weights.items()}
    count = x.new_zeros(())

    def loss(weights: dict[str, Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(torch.func.functional_call(model, weights, inputs), labels)

    gradient = torch.func.vmap(torch.func.grad(loss), (0, None, None)) if members else torch.func.grad(loss)

    def step(rows: Tensor) -> None:
        count.add_(1)
        for name, grad in gradient(weights, x[rows], y[rows]).items():
            mean, square = moments[name]
            mean.lerp_(grad, 1 - BETAS[0])
            square.lerp_(grad * grad, 1 - BETAS[1])
            change = mean / (1 - BETAS[0] ** count) / ((square / (1 - BETAS[1] ** count)).sqrt() + EPSILON)
            weights[name].mul_(1 - RATE * DECAY).sub_(RATE * change)

    torch.compiler.reset()
    return _epochs(work, torch.compile(step, fullgraph=True, dynamic=False), graph=work.on_gpu)


def _epochs(work: Work, step: Callable[[Tensor], None], graph: bool) -> Timer:
    order = torch.arange(work.steps * work.batch, device=work.device)
    batches = order.split(work.batch)

    def steps() -> None:
        for rows in batches:
            step(rows)

    run = captured(steps) if graph else steps
    return work.timer(lambda: (torch.randperm(len(order), out=order), run()))


def scikit_learn(work: Work) -> Timer:
    """Its Adam has no decoupled decay. Each stretch is one `fit` that goes on from the last."""
    from sklearn.neural_network import MLPClassifier

    x, y = (tensor.numpy() for tensor in work.data())
    y[: work.sizes[-1]] = np.arange(work.sizes[-1])[: len(y)]  # so that it has every output
    network = MLPClassifier(work.sizes[1:-1], batch_size=work.batch, n_iter_no_change=10**9, warm_start=True)

    def run(epochs: int) -> list[float]:
        with warnings.catch_warnings(action="ignore"):  # that it has not converged
            return [lap / epochs for lap in work.timer(partial(network.set_params(max_iter=epochs).fit, x, y))(1)]

    return run


def jax_scan(work: Work) -> Timer:
    """An epoch as one compiled `lax.scan` with its state donated, at the faster of two unroll factors."""
    import jax
    import optax

    jax.config.update(
        "jax_default_matmul_precision", "tensorfloat32" if work.on_gpu and work.precision == "tf32" else "highest"
    )
    device = jax.devices("gpu")[torch.device(work.device).index] if work.on_gpu else jax.devices("cpu")[0]
    place = partial(jax.device_put, device=device)
    x, y = (place(tensor.cpu().numpy()) for tensor in work.data())
    members, optimizer = (work.members,) if work.members > 1 else (), optax.adamw(RATE, weight_decay=DECAY)
    start = [p.detach().cpu().numpy().T for p in work.model().parameters()]

    def loss(weights: list[Any], values: Any, labels: Any) -> Any:
        for n in range(0, len(weights), 2):
            values = (jax.nn.relu(values) if n else values) @ weights[n] + weights[n + 1]
        return optax.softmax_cross_entropy_with_integer_labels(values, labels).mean()

    gradient = jax.vmap(jax.grad(loss), (0, None, None)) if members else jax.grad(loss)

    def epoch(unroll: int, state: Any, x: Any, y: Any, order: Any) -> Any:
        def step(state: Any, rows: Any) -> tuple[Any, None]:
            changes, moments = optimizer.update(gradient(state[0], x[rows], y[rows]), state[1], state[0])
            return (optax.apply_updates(state[0], changes), moments), None

        return jax.lax.scan(step, state, order, unroll=unroll)[0]

    def timer(unroll: int) -> Timer:
        weights = [place(np.broadcast_to(p, (*members, *p.shape)).copy()) for p in start]
        state, chance = (weights, place(optimizer.init(weights))), np.random.default_rng(0)
        jitted = jax.jit(partial(epoch, unroll), donate_argnums=0)

        def run() -> None:
            nonlocal state
            order = chance.permutation(len(x)).astype(np.int32).reshape(-1, work.batch)
            state = jax.block_until_ready(jitted(state, x, y, order))

        return work.timer(run)

    return min(map(timer, {1, min(16, work.steps)}), key=lambda candidate: min(candidate(1)))
