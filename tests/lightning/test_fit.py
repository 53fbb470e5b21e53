import copy
import csv
import gc
import os
import signal
import subprocess
import sys
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from mlp_torch import MLP, DivergedError, Ensemble, fit, losses
from mlp_torch.lightning import MLPModule
from tests.helpers import blobs, flat

pytestmark = pytest.mark.usefixtures("folder")
X, Y = torch.linspace(-1, 1, 60).view(12, 5), torch.arange(12) % 3


def test_trains_the_model_itself_where_it_is(device):
    model, (x, y) = MLP([5, 16, 3], dropout=0.1), blobs()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    result = fit(model, x, y, epochs=30, lr=0.02, device=device)
    assert result.model is model
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert not model.training
    assert (model(x).argmax(1) == y).float().mean() > 0.9
    assert [epoch["epoch"] for epoch in result.history] == list(range(1, 31))


def test_several_members_give_a_new_ensemble(device):
    model, (x, y) = MLP([5, 16, 3]), blobs()
    before = flat(model)
    result = fit(model, x, y, epochs=30, lr=0.02, members=3, device=device)
    assert isinstance(result.model, Ensemble)
    assert len(result.model.members) == len(result.best_epochs) == 3
    assert (result.model(x).argmax(1) == y).float().mean() > 0.9
    assert torch.equal(flat(model), before)


def test_leaves_no_trace(folder, capfd, recwarn, device):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        precision = torch.get_float32_matmul_precision()
        return torch.get_rng_state().tolist(), torch.get_num_threads(), precision, handlers, dict(os.environ)

    model = MLP([5, 8, 3], dropout=0.5)
    before = state()
    with torch.no_grad(), torch.autocast("cpu"):
        fit(model, X, Y, epochs=3, members=2, device=device)
    assert state() == before
    assert not list(folder.iterdir())
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list


@pytest.mark.parametrize(
    "options", [{}, {"stream": True}, {"engine": "autograd"}, {"optimizer": "sgd", "lr": 1e30}], ids=str
)
def test_keeps_nothing_alive_even_without_the_garbage_collector(options):
    x, seen = X.clone(), []
    watch = LambdaCallback(on_fit_start=lambda _, module: seen.append(weakref.ref(module.model)))
    gc.disable()
    try:
        with suppress(DivergedError):
            fit(MLP([5, 8, 3]), x, Y, epochs=3, callbacks=watch, device="cpu", **options)
        seen.append(weakref.ref(x.untyped_storage()))
        del x
        assert [each() is None for each in seen] == [True, True]
    finally:
        gc.enable()


def test_classes_from_pytorch_lightning_are_told_apart():
    old = pytest.importorskip("pytorch_lightning")

    class Mine(old.Callback):
        pass

    for given in ({"callbacks": [Mine()]}, {"logger": old.loggers.CSVLogger("logs")}):
        with pytest.raises(ValueError, match=r"(Mine|CSVLogger) comes from pytorch_lightning.*lightning\.pytorch"):
            fit(MLP([5, 3]), X, Y, **given)


def test_arrays_as_people_have_them_give_the_same_result():
    model, x = MLP([5, 8, 3]), np.arange(60).reshape(12, 5) % 7
    expected = flat(fit(copy.deepcopy(model), torch.tensor(x).float(), Y, epochs=2).model)
    frozen = x.astype("float32")
    frozen.flags.writeable = False
    for features, labels in [
        (x.tolist(), Y.tolist()),
        (x.astype("uint8"), Y.numpy().astype("uint16")),
        (np.asfortranarray(x.astype(">f8")), Y.int()),
        (x[::-1].copy()[::-1], Y.to(torch.uint8)),
        (frozen, Y),
    ]:
        assert torch.equal(flat(fit(copy.deepcopy(model), features, labels, epochs=2).model), expected)


def test_any_module_with_several_arguments():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = nn.Embedding(3, 3), nn.Linear(5, 3)

        def forward(self, category, numbers):
            return self.table(category) + self.linear(numbers)

    model = fit(Tables(), (Y, X), Y, nn.MultiMarginLoss(), epochs=100, lr=0.1, engine="autograd", validation=0).model
    assert torch.equal(model(Y, X).argmax(1), Y)


def test_loggers_get_every_epoch_whatever_the_block_size():
    result = fit(MLP([5, 8, 3]), *blobs(), epochs=7, batch_size=50, logger=CSVLogger("logs", "", ""), block_epochs=3)
    with open("logs/metrics.csv") as file:
        assert [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)] == result.history
    assert result.history[-1]["step"] == 14


@pytest.mark.parametrize("members", [1, 2])
def test_stock_callbacks_count_epochs_and_see_the_live_weights(members):
    (x, y), saver = blobs(), ModelCheckpoint("saved", monitor="val_loss")
    callbacks = [EarlyStopping("val_loss", patience=2), saver, LearningRateMonitor()]
    options = {"validation": (x, (y + 1) % 3), "lr": 0.05, "schedule": "constant", "members": members}
    result = fit(MLP([5, 8, 3]), x, y, callbacks=callbacks, logger=CSVLogger("logs"), **options)
    assert len(result.history) == 3
    saved = MLPModule.load_from_checkpoint(saver.best_model_path, map_location="cpu").model
    each = [losses.CrossEntropyLoss()(network(x), (y + 1) % 3) for network in getattr(saved, "members", [saved])]
    assert torch.stack(each).mean().item() == pytest.approx(result.history[0]["val_loss"], rel=1e-5)


def test_a_clusters_variables_are_ignored(folder):
    (folder / "hpc_ckpt_1.ckpt").write_text("another job's")
    cluster = {
        "SLURM_NTASKS": "4",
        "SLURM_PROCID": "2",
        "SLURM_JOB_NAME": "job",
        "SLURM_JOB_ID": "7",
        "RANK": "2",
        "WORLD_SIZE": "4",
        "LOCAL_RANK": "2",
        "TORCHELASTIC_RUN_ID": "x",
    }
    code = """
import os, torch, mlp_torch
from lightning.pytorch.loggers import CSVLogger
mlp_torch.fit(mlp_torch.MLP([1, 1]), torch.ones(4, 1), torch.ones(4, 1), epochs=3, logger=CSVLogger("logs", "", ""))
print(len(open("logs/metrics.csv").readlines()), os.environ["SLURM_NTASKS"], os.environ["WORLD_SIZE"])
"""
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ | cluster).split() == [b"4"] * 3


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_reaches_the_caller_and_once_keeps_the_progress(presses):
    model = MLP([5, 8, 3])
    before, handler = flat(model), signal.getsignal(signal.SIGINT)
    press = LambdaCallback(on_train_epoch_end=lambda *_: [signal.raise_signal(signal.SIGINT) for _ in range(presses)])
    with pytest.raises(KeyboardInterrupt):
        fit(model, X, Y, callbacks=press)
    assert torch.equal(flat(model), before) == (presses == 2)
    assert signal.getsignal(signal.SIGINT) is handler


def test_divergence_leaves_the_model_as_it_was():
    model = MLP([5, 8, 1])
    before = flat(model)
    with pytest.raises(DivergedError):
        fit(model, 100 * X, X[:, :1], optimizer="sgd", lr=10)
    assert torch.equal(flat(model), before)


def spoilt(tensor, value):
    tensor = tensor.clone()
    tensor[7] = value
    return tensor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[:, :4]}, r"cannot take x of shape \(12, 4\).*takes \(rows, 5\)"),
        ({"x": X[:11]}, "x has 11 rows but y has 12"),
        ({"x": X[:0], "y": Y[:0]}, "at least one row"),
        ({"x": spoilt(X, torch.nan)}, "x holds NaN at row 7, column 0"),
        ({"x": spoilt(X.double(), 1e300)}, "too much for torch.float32"),
        ({"x": [[1, 2], [3]]}, "same length"),
        ({"y": ["cat"] * 12}, "y must hold real numbers"),
        ({"y": spoilt(Y, 3)}, "indices from 0 to 2, but row 7 has 3"),
        ({"y": spoilt(Y, -100)}, "row 7 has -100"),
        ({"y": Y[:, None]}, r"y of shape \(12, 1\) does not suit"),
        ({"y": Y.float(), "loss": "cross_entropy"}, "must be integers"),
        ({"y": torch.ones(12, 3), "loss": "cross_entropy"}, "add up to 1"),
        ({"y": spoilt(torch.ones(12, 3), torch.inf)}, "y holds infinity"),
        ({"y": -torch.ones(12, 3), "loss": nn.BCEWithLogitsLoss()}, "between 0 and 1"),
        ({"model": MLP([5, 1]), "y": Y - 1}, "all ±1 or all 0/1"),
        ({"model": MLP([5, 1]), "y": Y * 0, "loss": "cross_entropy"}, "softmax over one score"),
        ({"model": MLP([5, 2]), "y": Y.float(), "loss": nn.MSELoss()}, "one output per target"),
        ({"optimizer": "sgd", "beta2": 0.9}, "beta2 is for the adamw"),
        ({"schedule": "constant", "warmup": 0.3}, "warmup is for the cosine"),
        ({"stream": True, "block_epochs": 4}, "drop block_epochs"),
        ({"scale": "yes"}, "scale must be"),
        ({"members": 10**6}, "fewer members"),
        ({"model": MLP([5, 3]).half()}, "all float32 or all float64"),
        ({"model": MLP([5, 3]).requires_grad_(False)}, "no parameter to train"),
        ({"validation": (X[:, :4], Y)}, "cannot take validation x"),
        ({"validation": (X, Y + 1)}, "validation y must hold class indices"),
        ({"validation": 1.5}, "validation must be"),
        ({"validation": 0, "patience": 3}, "patience needs validation"),
        ({"loss": losses.ZeroOneLoss()}, "0-1 loss cannot be trained on"),
        ({"loss": "hinj"}, "did you mean 'hinge'"),
        ({"engine": "turbo"}, "engine must be one of auto, fused, manual, autograd"),
        ({"optimizer": "adam"}, "did you mean 'adamw'"),
        ({"lr": float("nan")}, "lr must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"callbacks": [print]}, "Lightning Callback"),
    ],
)
def test_bad_input_is_named_before_training(change, message):
    started = LambdaCallback(on_fit_start=lambda *_: pytest.fail("training started"))
    with pytest.raises(ValueError, match=message):
        fit(**{"model": MLP([5, 3]), "x": X, "y": Y, "callbacks": started} | change)
