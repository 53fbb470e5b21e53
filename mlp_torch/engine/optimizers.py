"""AdamW and SGD with momentum, as torch defines them, on the members' flat buffers."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from mlp_torch.engine.members import Members
from mlp_torch.engine.schedule import rate_factor
from mlp_torch.settings import Settings

EPSILON = 1e-8
RATE_COLUMNS = 4


def rate_table(settings: Settings, first: int, count: int, steps: int, device: torch.device) -> Tensor:
    """What changes from step to step, for `count` steps from `first`: (count, RATE_COLUMNS) float32.

    The columns are the rate, the step's number t from 1, and Adam's corrections 1/(1 − β₁ᵗ) and 1/√(1 − β₂ᵗ).
    """
    t = torch.arange(first + 1, first + count + 1, dtype=torch.float64, device=device)
    factor = rate_factor(t - 1, steps, settings.warmup) if settings.schedule == "cosine" else torch.ones_like(t)
    return torch.stack(
        [settings.lr * factor, t, 1 / (1 - settings.momentum**t), (1 - settings.beta2**t).rsqrt()], 1
    ).float()


def stock_optimizer(parameters: Iterable[Tensor], settings: Settings, fused: bool = False) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, settings.lr, settings.momentum, weight_decay=settings.decay)
    betas = (settings.momentum, settings.beta2)
    return torch.optim.AdamW(parameters, settings.lr, betas, EPSILON, settings.decay, fused=fused or None)


def member_optimizer(
    members: Members, which: Iterable[int], settings: Settings, fused: bool = False
) -> torch.optim.Optimizer:
    """A stock optimizer for those members that keeps its moments in their buffers, where a checkpoint finds them."""
    owned = [(member, *named) for member in which for named in members.parameters(member).items()]
    optimizer = stock_optimizer([parameter for _, _, parameter in owned], settings, fused)
    for member, name, parameter in owned:
        first, second = members.view(members.moments[:, member], name)
        step = torch.zeros((), dtype=torch.float32, device=parameter.device if fused else "cpu")
        adamw = {"step": step, "exp_avg": first, "exp_avg_sq": second}
        optimizer.state[parameter] = adamw if settings.optimizer == "adamw" else {"momentum_buffer": first}
    return optimizer


def set_step(optimizer: torch.optim.Optimizer, taken: float) -> None:
    for state in optimizer.state.values():
        if "step" in state:
            state["step"].fill_(taken)


def flat_update(members: Members, grads: Tensor, rates: Tensor, settings: Settings) -> list[Callable[[], object]]:
    """The calls that apply `grads` to every member at once, at the rate that `rates`, a row of the table, holds then.

    They go straight to the kernels behind `torch.optim`'s `fused=True`, whose Python costs more than a small step.
    """
    first, second = members.moments
    common = {"lr": rates[0], "weight_decay": settings.decay, "maximize": False}
    if settings.optimizer == "sgd":
        buffers = [first] if settings.momentum else []
        common |= {"momentum": settings.momentum, "dampening": 0.0, "nesterov": False, "is_first_step": False}
        update = partial(torch._fused_sgd_, [members.values], [grads], buffers, **common)
    else:
        common |= {"beta1": settings.momentum, "beta2": settings.beta2, "eps": EPSILON, "amsgrad": False}
        update = partial(torch._fused_adamw_, [members.values], [grads], [first], [second], [], [rates[1]], **common)
    return [partial(_clip, grads, settings.clip), update] if settings.clip else [update]


def _clip(grads: Tensor, most: float) -> None:
    """`clip_grad_norm_`, for each member's row."""
    grads.mul_((most / (torch.linalg.vector_norm(grads, dim=1, keepdim=True) + 1e-6)).clamp_(max=1))
