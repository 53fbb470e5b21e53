"""Picks the engine: the one asked for, or the fastest that applies."""

import warnings

from mlp_torch.backprop.registry import NoRuleError, layers_of, refuse_gradient_hooks
from mlp_torch.engine.autograd import AutogradStep
from mlp_torch.engine.fused import FusedFailedError, NotFusableError, fused_step
from mlp_torch.engine.job import Job
from mlp_torch.engine.manual import StackStep, TapeStep
from mlp_torch.engine.stack import NotAStackError, as_stack
from mlp_torch.engine.step import Step


def choose_gradients(job: Job) -> tuple[str, str]:
    """Whether a job that is streamed takes "manual" gradients or "autograd", and why."""
    if job.settings.engine == "fused":
        raise ValueError("the fused engine needs all the data on one device; use engine auto or manual")
    reason = _against_the_rules(job)
    return "autograd" if reason else "manual", reason or "a batch at a time, through MLPModule"


def _against_the_rules(job: Job) -> str | None:
    """Why autograd is to be used, if it is. `auto` warns when it loses speed that the user would expect."""
    if job.settings.engine == "autograd":
        return "as asked"
    try:
        if job.trained is not job.model:
            raise NoRuleError(f"the loss ({type(job.loss).__name__}) has parameters to train", "use engine auto")
        refuse_gradient_hooks(network := job.members.networks[0])
        layers_of(network), layers_of(job.loss, name="loss")
    except NoRuleError as error:
        if job.settings.engine != "auto":
            raise
        warnings.warn(f"training with autograd, because {error.reason}", stacklevel=6)
        return error.reason
    return None


def choose_step(job: Job) -> tuple[Step, str]:
    """The engine's step, and why it is that one."""
    if why := _against_the_rules(job):
        return AutogradStep(job), why
    asked, layers, (loss, *_) = (
        job.settings.engine,
        layers_of(job.members.networks[0]),
        layers_of(job.loss, name="loss"),
    )
    stack, reason = None, "as asked"
    try:
        stack = as_stack(job, layers, loss)
        if asked != "manual":
            return fused_step(job, stack), reason if asked == "fused" else "the fastest on a GPU"
    except (NotAStackError, NotFusableError) as error:
        if asked == "fused":
            raise ValueError(f"the fused engine cannot be used, because {error}; use engine auto or manual") from error
        if isinstance(error, FusedFailedError):
            warnings.warn(f"training with the manual engine, because {error}", stacklevel=5)
        if asked == "auto":
            reason = str(error) if job.device.type == "cuda" else "the fastest on a CPU"
    return StackStep(job, stack) if stack else TapeStep(job, loss), reason
