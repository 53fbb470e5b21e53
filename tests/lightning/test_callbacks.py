"""Under `fit`, a callback works as under a plain Trainer or is refused by name."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from mlp_torch import MLP, fit
from mlp_torch.lightning import MLPModule
from mlp_torch.lightning.callbacks import STEP_HOOKS
from tests.helpers import blobs, flat

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:::lightning")]


def trained(*given, **options):
    torch.manual_seed(0)
    options = {"epochs": 4, "batch_size": 30, "lr": 0.05, "validation": 0, "callbacks": list(given)} | options
    return fit(MLP([5, 8, 3]), *blobs(), **options)


def test_every_hook_is_called_as_often_and_with_the_same_kind_of_batch(device):
    def counted(run):
        calls = Counter()

        def note(hook):
            def call(trainer, module, *rest):
                batches = [part for part in rest if isinstance(part, list)]
                calls[hook, trainer.global_step, *(tuple(t.shape) for batch in batches for t in batch)] += 1

            return call

        run(LambdaCallback(**{hook: note(hook) for hook in (*STEP_HOOKS, "on_train_epoch_end")}))
        return calls

    (x, y), quiet = blobs(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loaders = [DataLoader(TensorDataset(x[:rows], y[:rows]), 30) for rows in (90, 40)]
    plain = counted(
        lambda hooks: Trainer(max_epochs=4, devices=1, num_sanity_val_steps=0, callbacks=hooks, **quiet).fit(
            MLPModule(MLP([5, 3])), *loaders
        )
    )
    assert counted(lambda hooks: trained(hooks, validation=(x[:40], y[:40]), device=device)) == plain


def test_a_callback_that_only_watches_changes_nothing_and_sees_real_gradients():
    norms = []
    watch = LambdaCallback(on_after_backward=lambda _, module: norms.append(module.model[0].weight.grad.norm()))
    torch.testing.assert_close(flat(trained(watch, device="cpu").model), flat(trained(device="cpu").model))
    assert len(norms) == 12 and min(norms) > 0


def test_the_rate_monitor_logs_the_rate_in_use():
    result = trained(monitor := callbacks.LearningRateMonitor("step"), logger=CSVLogger("logs"), warmup=0.5)
    assert monitor.lrs["lr-AdamW"][2::3] == [epoch["lr"] for epoch in result.history]
    assert monitor.lrs["lr-AdamW"][0] == pytest.approx(0.05 / 6)


@pytest.mark.parametrize(("options", "steps"), [({"every_n_train_steps": 5}, [5, 10]), ({}, [3, 6, 9, 12])])
def test_checkpoints_count_real_steps(options, steps):
    trained(callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, **options))
    assert {path.stem for path in Path("saved").iterdir()} == {f"step={step}" for step in steps}


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end", "on_train_end"])
@pytest.mark.parametrize("rebinding", [False, True])
@pytest.mark.filterwarnings("ignore:training with autograd")
@pytest.mark.parametrize("unit", [1, 1000])
def test_a_callback_that_changes_the_weights_has_the_last_word(hook, rebinding, unit):
    def prune(_, module, *rest):
        weight = module.model[0].weight
        mask = torch.arange(5, device=weight.device) > 0
        setattr(weight, "data", weight.data * mask) if rebinding else weight.data.mul_(mask)

    x, y = blobs()
    model = fit(MLP([5, 8, 3]), unit * x, y, epochs=20, lr=0.05, callbacks=LambdaCallback(**{hook: prune})).model
    assert not model[0].weight[:, 0].any() and model[0].weight[:, 1:].all()


def test_a_callback_may_set_a_constant_rate_or_stop_within_an_epoch():
    def halt(trainer, *_):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.0

    torch.manual_seed(0)
    start = flat(MLP([5, 8, 3]))
    assert torch.equal(flat(trained(LambdaCallback(on_train_batch_start=halt), schedule="constant").model), start)
    stopped = trained(LambdaCallback(on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", True)))
    assert not stopped.history and not torch.equal(flat(stopped.model), start)


class Slowing(Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2


class Freezing(Callback):
    def on_train_epoch_end(self, trainer, module):
        module.model[0].requires_grad_(False)


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.StochasticWeightAveraging(0.01),
        callbacks.WeightAveraging(),
        callbacks.ModelPruning("l1_unstructured"),
        callbacks.GradientAccumulationScheduler({0: 2}),
        Slowing(),
        Freezing(),
    ],
    ids=lambda callback: type(callback).__name__,
)
def test_what_cannot_work_is_refused_by_name(callback):
    with pytest.raises(ValueError, match=f"{type(callback).__name__}.*MLPModule"):
        trained(copy.deepcopy(callback))


@pytest.mark.filterwarnings("ignore:training with autograd")
@pytest.mark.parametrize("unit", [1, 1000])
def test_a_model_may_keep_state_that_is_no_tensor(unit):
    class Noted(torch.nn.Linear):
        def get_extra_state(self):
            return {"note": "kept"}

        def set_extra_state(self, state):
            assert state == {"note": "kept"}

    (x, y), epochs = blobs(), []
    hooks = LambdaCallback(on_train_epoch_end=lambda trainer, module: epochs.append(trainer.current_epoch))
    fit(Noted(5, 3), unit * x, y, epochs=2, callbacks=[hooks])
    assert epochs == [0, 1]
