"""How a model is run: its arguments, its device, and the process-wide settings that a call borrows and puts back."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

POINTS_AT_ONCE = {"cpu": 2**11, "cuda": 2**16}


def arguments(x: Any) -> tuple[Any, ...]:
    """A model's arguments, from one or from a tuple of them. A last one of None, such as no mask, is left out."""
    given = x if isinstance(x, tuple) else (x,)
    return arguments(given[:-1]) if len(given) > 1 and given[-1] is None else given


def rows_at_once(shape: torch.Size, device: torch.device) -> int:
    """How many rows of an input to evaluate together. Each point of a cloud costs as much memory as a plain row."""
    return max(1, POINTS_AT_ONCE.get(device.type, 2**16) // max(1, shape[1:-1].numel()))


def resolve_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        why = "torch finds no GPU" if torch.version.cuda else "this build of torch has no CUDA support"
        raise ValueError(f"device {name!r} was asked for, but {why}; use device cpu or auto")
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no device {name!r}; use cuda:0 to cuda:{torch.cuda.device_count() - 1}")
    return torch.device("cuda", index)


def reseed(device: torch.device, *key: int | str) -> None:
    """Make the device's next random numbers a function of `key`. Call it inside `isolated`."""
    seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())
    (torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator).manual_seed(
        seed
    )


@contextmanager
def isolated(device: torch.device, one_thread: bool = False) -> Iterator[None]:
    """Work on `device` without the caller's autocast, and leave their random state and thread count as they were."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.random.fork_rng([device.index] if device.type == "cuda" else [], device_type="cuda"))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if one_thread:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each submodule gets back its own."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def uses_tf32() -> bool:
    """Whether products on a GPU round to TF32. Both of torch's switches set this value, and reading it never fails."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@contextmanager
def gpu_precision(precision: str) -> Iterator[None]:
    """Take products on a GPU in "tf32" or in "float32", whichever of torch's switches the caller has used."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = "none"  # which follows `torch.backends.fp32_precision` again, as it may have before
        if matmul.fp32_precision != before:
            matmul.fp32_precision = before
