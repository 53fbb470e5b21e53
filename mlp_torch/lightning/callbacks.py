"""Sorts the callbacks that are given to `fit` by what they need, so that none is silently left without it."""

from collections.abc import Sequence

from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock

STEP_HOOKS = [
    name for name in vars(Callback) if name.startswith(("on_train_batch_", "on_before_", "on_after_", "on_validation_"))
]
VALIDATION_HOOKS = [name for name in STEP_HOOKS if name.startswith("on_validation_")]
# These have such hooks, yet work as well when they see only the ends of epochs.
CONTENT_WITH_EPOCHS = (
    stock.ModelCheckpoint,
    stock.EarlyStopping,
    stock.Timer,
    stock.TQDMProgressBar,
    stock.RichProgressBar,
)
# These take over what `fit` decides itself: the layers, the optimizer, the batches or the weights that are kept.
REFUSED = (
    stock.StochasticWeightAveraging,
    stock.WeightAveraging,
    stock.ModelPruning,
    stock.BaseFinetuning,
    stock.GradientAccumulationScheduler,
    stock.LearningRateFinder,
    stock.BatchSizeFinder,
    stock.BasePredictionWriter,
)


def names_of(callbacks: Sequence[Callback]) -> str:
    return " or ".join(dict.fromkeys(type(callback).__name__ for callback in callbacks))


def refusal(callbacks: Sequence[Callback], why: str) -> ValueError:
    return ValueError(
        f"fit cannot run {names_of(callbacks)}, because {why}; use mlp_torch.lightning.MLPModule under your own Trainer"
    )


def needing_steps(callbacks: Sequence[Callback]) -> list[Callback]:
    """Those that must see every optimizer step, or Lightning's validation loop."""
    for callback in callbacks:
        if isinstance(callback, REFUSED):
            raise refusal([callback], "fit itself decides on the layers, the batches, the rate and the weights to keep")
    return [
        callback
        for callback in callbacks
        if _has_hook(callback, STEP_HOOKS)
        or needs_validation(callback)
        or (isinstance(callback, stock.ModelCheckpoint) and not callback.every_n_epochs)
    ]


def reads_gradients(callback: Callback) -> bool:
    return _has_hook(callback, [name for name in STEP_HOOKS if name.startswith(("on_before_", "on_after_"))])


def needs_validation(callback: Callback) -> bool:
    asked = any(vars(callback).get(f"_{action}_on_train_epoch_end") is False for action in ("check", "save"))
    return asked or _has_hook(callback, VALIDATION_HOOKS)


def _has_hook(callback: Callback, hooks: list[str]) -> bool:
    base = next((kind for kind in CONTENT_WITH_EPOCHS if isinstance(callback, kind)), Callback)
    return any(hook in vars(callback) or getattr(type(callback), hook) is not getattr(base, hook) for hook in hooks)
