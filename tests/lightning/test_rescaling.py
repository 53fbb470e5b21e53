"""`fit` on numbers that are far from unit scale."""

import copy

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from mlp_torch import MLP, fit
from mlp_torch.lightning import MLPModule
from tests.helpers import flat

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:training with autograd")]
UNIT = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (600, 3)))
X = UNIT * torch.tensor([40_000, 1e-4, 1]) + torch.tensor([1.7e9, 0, 0], dtype=torch.float64)
Y = 3e5 + 5e4 * UNIT.sum(1, keepdim=True)
QUICK = {"epochs": 25, "lr": 0.02}


def r2(model, x=X, y=Y):
    y = y.double()
    return 1 - float(((model(x.float()).detach().view(y.shape) - y).square().mean(0) / y.var(0)).max())


class Custom(nn.Module):
    def __init__(self, skip=False):
        super().__init__()
        self.last, self.first, self.skip = nn.Linear(16, 1), nn.Linear(3, 16), skip

    def forward(self, x):
        scores = self.last(self.first(x.view(x.size(0), -1)).relu()).squeeze(1)
        return scores + x[:, 0] if self.skip else scores


@pytest.mark.parametrize(
    ("build", "y", "options"),
    [
        (lambda: MLP([3, 16, 1]), Y, {}),
        (lambda: MLP([3, 1]), Y[:, 0], {"epochs": 60}),
        (lambda: MLP([3, 16, 1], norm="batch"), Y, {}),
        (lambda: MLP([3, 16, 2]), torch.cat([Y, 1e-5 * UNIT[:, :1]], 1), {"members": 2}),
        (lambda: MLP([3, 16, 1]), Y, {"loss": nn.L1Loss(), "stream": True}),
        (lambda: MLP([3, 16, 1]), Y, {"validation": (X[:50], Y[:50]), "members": 2}),
        (Custom, Y[:, 0], {}),
        (lambda: MLP([3, 16, 1]), Y.long(), {"loss": "mse"}),
    ],
)
def test_the_model_takes_and_gives_raw_values(build, y, options, device):
    x = X.clone()
    assert r2(fit(build(), x, y, device=device, **QUICK | options).model, X, y) > 0.98
    assert torch.equal(x, X)


def test_the_history_and_what_callbacks_see_are_in_the_users_units():
    saver, seen = ModelCheckpoint("saved", monitor="val_loss"), []
    watch = LambdaCallback(on_train_epoch_end=lambda _, module: seen.append(r2(module.model)))
    result = fit(MLP([3, 16, 1]), X, Y, validation=(X, Y), callbacks=[saver, watch], device="cpu", **QUICK)
    assert 1 - result.history[3]["val_loss"] / float(Y.var()) == pytest.approx(seen[3], abs=2e-3)
    assert r2(MLPModule.load_from_checkpoint(saver.best_model_path).model) > 0.98


def test_a_callback_that_sees_each_step_gets_raw_batches_for_a_raw_model():
    scores = []
    watch = LambdaCallback(on_train_batch_end=lambda _, module, out, batch, n: scores.append(r2(module, *batch)))
    assert r2(fit(MLP([3, 16, 1]), X, Y, callbacks=watch, **QUICK).model) > 0.98 and scores[-1] > 0.98


@pytest.mark.parametrize("first", [{}, {"scale": False, "epochs": 150}], ids=str)
def test_a_trained_model_is_not_set_back(first):
    x, y = (X, Y) if not first else (40 * UNIT, 40 * UNIT.sum(1, keepdim=True))
    model = fit(MLP([3, 16, 1]), x, y, **QUICK | first).model
    before = r2(model, x, y)
    assert r2(fit(model, x, y, epochs=1, lr=1e-5).model, x, y) > before - 1e-3 > 0.97


@pytest.mark.parametrize(
    "x", [UNIT, 5 + 9 * UNIT, (UNIT > 0.98) * UNIT / 50, torch.cat([UNIT[:, :2], torch.ones(600, 1)], 1)], ids=range(4)
)
def test_well_scaled_data_trains_exactly_as_without_scaling(x):
    model, y = MLP([3, 8, 1]), 3 * UNIT[:, :1] + 2
    assert torch.equal(*(flat(fit(copy.deepcopy(model), x, y, epochs=2, scale=s).model) for s in ("auto", False)))


def test_one_wild_cell():
    x, y = UNIT.clone(), UNIT[:, :1].clone()
    x[5, 0] = 999999
    with pytest.warns(UserWarning, match="column 0 of x has a value far from all its others"):
        assert r2(fit(MLP([3, 16, 1]), x, y, **QUICK).model, UNIT, y) > 0.97
    y[7] = -999999
    with pytest.raises(ValueError, match=r"y holds -999999 in row 7.*scale=False"):
        fit(MLP([3, 16, 1]), UNIT, y)


@pytest.mark.parametrize(
    ("model", "x", "y", "loss", "words"),
    [
        (Custom(skip=True), X, UNIT[:, 1], None, "no better than a constant answer, and column 0 of x"),
        (MLP([3, 8, 1]), UNIT, Y, nn.HuberLoss(), "no better than a constant answer, and column 0 of y"),
        (nn.Sequential(nn.Tanh(), MLP([3, 8, 2])), X, (UNIT[:, 0] > 0).long(), None, "constant answer, and column 0"),
        (MLP([3, 8, 1]), 1.7e9 + UNIT, Y, None, "too fine for a model in torch.float32"),
    ],
)
def test_what_cannot_be_rescaled_is_named_and_the_model_left_as_it_was(model, x, y, loss, words):
    before = flat(model)
    with pytest.raises(ValueError, match=words):
        fit(model, x, y, loss, epochs=5)
    assert torch.equal(flat(model), before)
    assert len(fit(model, x, y, loss, epochs=1, scale=False).history) == 1


def test_a_model_that_copes_by_itself_is_not_refused():
    model = nn.Sequential(nn.BatchNorm1d(3), MLP([3, 16, 1]))
    assert r2(fit(model, 100 * UNIT, UNIT[:, :1], **QUICK).model, 100 * UNIT, UNIT[:, :1]) > 0.9
