"""Decides whether the Triton kernels apply, and has them checked before they are used."""

import os
from importlib.util import find_spec

import torch

from mlp_torch.engine.job import Job
from mlp_torch.engine.kernel_check import first_mistake
from mlp_torch.engine.stack import Stack
from mlp_torch.engine.step import Step
from mlp_torch.memory import is_out_of_memory

MOST_OUTPUTS = 256  # the head kernel holds whole rows of scores
MOST_FLOPS = 2e9  # per member and step; past this, launches no longer matter and `auto` leaves the products to cuBLAS


class NotFusableError(Exception):
    """Says why the kernels do not apply."""


class FusedFailedError(NotFusableError):
    """The kernels apply, but do not work on this machine."""


def fused_step(job: Job, stack: Stack) -> Step:
    """The fused step, once it has compiled and passed its check. Rewind the members afterwards."""
    if reason := _obstacle(job, stack):
        raise NotFusableError(reason)
    if find_spec("triton") is None:
        raise FusedFailedError("Triton is not installed")
    try:
        from mlp_torch.engine.kernels.launch import FusedStep

        mistake = first_mistake(job, stack, FusedStep)
    except Exception as error:  # Triton and the C compiler under it raise many kinds
        if is_out_of_memory(error):
            raise
        detail = str(error).strip().rpartition("\n")[2]
        raise FusedFailedError(f"the kernels could not be built ({type(error).__name__}: {detail})") from error
    if mistake:
        raise FusedFailedError(f"in the kernels, {mistake} differs from the manual formulas by more than rounding")
    return FusedStep(job, stack)


def _obstacle(job: Job, stack: Stack) -> str | None:
    asked, batch = job.settings.engine == "fused", job.batches[0][1]
    if job.device.type != "cuda" and not (asked and os.environ.get("TRITON_INTERPRET") == "1"):
        return "it needs a CUDA GPU"
    if job.dtype != torch.float32:
        return "the kernels are for float32"
    if job.settings.clip:
        return "clipping needs the whole gradient, which the kernels never store"
    if job.outputs > MOST_OUTPUTS:
        return f"the model has {job.outputs} outputs and the kernels take up to {MOST_OUTPUTS}"
    if max(job.members.values.shape[1], batch * sum(layer.inputs + layer.outputs for layer in stack.layers)) >= 2**30:
        return "the layers are too large for the kernels' 32-bit offsets"
    if not asked and stack.flops(batch) > MOST_FLOPS:
        return "products this large are faster in cuBLAS"
    return None
