"""`fit` respects the losses and modules that it is given."""

import copy

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn import functional

from mlp_torch import MLP, DivergedError, fit
from mlp_torch.lightning import MLPModule
from mlp_torch.lightning.trainer import course_for
from tests.helpers import blobs, flat, make_loop

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:training with autograd")]
X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] - X[:, 1]
QUICK = {"epochs": 30, "lr": 0.03, "batch_size": 50}


@pytest.mark.parametrize(
    "loss",
    [
        None,
        nn.SmoothL1Loss(),
        lambda s, y: (y - s).square().mean(),
        lambda s, y: (s[:, 0] - y).abs().mean(),  # which needs the target flat
        lambda s, y: functional.mse_loss(s - s.T, y[:, None] - y) + (s.mean() - y.mean()) ** 2,
    ],
)
def test_a_flat_target_meets_each_score_once(loss):
    assert (fit(MLP([4, 16, 1]), X, Y, loss, **QUICK).model(X)[:, 0] - Y).square().mean() < 0.05


def test_a_column_of_targets_with_flat_scores_and_one_target_with_several_quantiles():
    model = nn.Sequential(MLP([4, 16, 1]), nn.Flatten(0))
    assert (fit(model, X, Y[:, None], nn.L1Loss(), **QUICK).model(X) - Y).abs().mean() < 0.2

    def pinball(s, y, q=torch.tensor([0.1, 0.9])):  # noqa: B008
        return torch.maximum(q.to(s) * (y - s), (q.to(s) - 1) * (y - s)).mean()

    low, high = fit(MLP([4, 16, 2]), X, Y[:, None] + torch.randn(200, 1), pinball, **QUICK).model(X).T
    assert (high > low).float().mean() > 0.95


@pytest.mark.parametrize(
    ("outputs", "y", "loss"),
    [
        (3, Y[:, None], nn.L1Loss()),
        (3, Y, lambda s, y: (s - y).abs().mean()),
        (1, X, nn.PoissonNLLLoss()),
        (1, X, lambda s, y: (s - y).abs().mean()),
    ],
)
def test_shapes_that_cannot_be_matched_are_refused(outputs, y, loss):
    with pytest.raises(ValueError, match=rf"with scores of shape \(rows, {outputs}\)"):
        fit(MLP([4, outputs]), X, y, loss)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_mlp_module_refuses_to_broadcast():
    with pytest.raises(ValueError, match="would broadcast"):
        Trainer(barebones=True, devices=1).fit(MLPModule(MLP([4, 1]), nn.L1Loss()), iter([(X, Y)]))


def test_float_labels_of_0_and_1_are_classified_unless_the_model_bounds_its_output():
    several, one_hot = (X[:, :2] > 0).float(), functional.one_hot(X.argmax(1)).float()
    assert ((fit(MLP([4, 16, 2]), X, several, **QUICK).model(X) > 0) == several).float().mean() > 0.95
    assert (fit(MLP([4, 16, 4]), X, one_hot, **QUICK).model(X).softmax(1) - one_hot).abs().mean() < 0.05
    bounded = nn.Sequential(MLP([4, 16, 2]), nn.Sigmoid())
    assert "val_accuracy" not in fit(bounded, X, several, epochs=1).history[0]


class Laplace(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_width = nn.Parameter(torch.zeros(()))

    def forward(self, s, y):
        return ((s - y).abs() / self.log_width.exp() + self.log_width).mean()


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"members": 2}], ids=str)
def test_a_losss_parameters_train(options, device):
    result = fit(MLP([4, 16, 1]), X, Y, loss := Laplace(), device=device, **QUICK, **options)
    assert result.history[-1]["val_loss"] < -0.5 and "has parameters to train" in result.engine_reason
    assert (loss.log_width < -1) == ("members" not in options) and result.model(X).shape == (200, 1)


def test_a_penalty_acts_on_the_weights_being_trained_or_is_refused():
    class Penalised(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, s, y):
            return functional.mse_loss(s, y) + 10 * self.model[0].weight.abs().sum()

    model = MLP([4, 1])
    assert fit(model, X, Y, Penalised(model), **QUICK).model[0].weight.abs().max() < 0.05
    with pytest.raises(ValueError, match="uses a parameter that it does not hold"):
        fit(model, X, Y[:, None], lambda s, y: Penalised(model)(s, y), device="cpu")


@pytest.mark.parametrize("options", [{}, {"engine": "autograd"}, {"stream": True}, {"members": 2}], ids=str)
def test_a_frozen_part_in_evaluation_mode_stays_in_it(options):
    frozen = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)).requires_grad_(False).eval()
    before, model = copy.deepcopy(frozen.state_dict()), nn.Sequential(frozen, nn.Linear(8, 1))
    for _ in range(2):  # the second time, the whole model is in evaluation mode
        result = fit(model, X + 2, Y, **QUICK | {"lr": 0.1}, **options)
        assert result.history[-1]["train_loss"] < 0.05
    torch.testing.assert_close(getattr(result.model, "members", [model])[-1][0].state_dict(), before)


def test_dropout_is_off_only_where_it_was_switched_off_by_itself():
    def weights(model):
        return flat(fit(copy.deepcopy(model), X, Y, epochs=2).model)

    model = MLP([4, 8, 1], dropout=0.5)
    dropping, without = weights(model), weights(nn.Sequential(model[0], model[1], model[3]))
    assert torch.equal(weights(model.eval()), dropping)
    model.train()[2].eval()
    assert torch.equal(weights(model), without)


class Bare(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x):
        return x @ self.weight


def test_members_start_differently_or_are_refused():
    values = make_loop(Bare(torch.randn(4, 4)), X, X, members=3).members.values
    assert len(values.unique(dim=0)) == 3 and len(values.sort().values.unique(dim=0)) == 1
    with pytest.raises(ValueError, match="would all start with the same weights"):
        fit(Bare(torch.zeros(4, 4)), X, X, members=2)


@pytest.mark.parametrize("options", [{"engine": "manual"}, {"engine": "autograd"}, {"stream": True}], ids=str)
@pytest.mark.parametrize("spoilt", [[0], [1], [0, 1, 2]], ids=str)
def test_one_diverging_member_does_not_end_the_others(options, spoilt, monkeypatch):
    def spoiling(job, **given):
        course = course_for(job, **given)
        job.members.values[spoilt] = 1e30
        return course

    model, data, options = MLP([5, 8, 3]), blobs(), options | {"members": 3, "epochs": 4, "batch_size": 8}
    expected = [flat(member) for n, member in enumerate(fit(model, *data, **options).model.members) if n not in spoilt]
    monkeypatch.setattr("mlp_torch.lightning.fitting.course_for", spoiling)
    if not expected:
        with pytest.raises(DivergedError):
            fit(model, *data, **options)
        return
    with pytest.warns(UserWarning, match=f"member {spoilt[0] + 1} diverged in epoch 1"):
        result = fit(model, *data, **options)
    assert len(result.history) == 4 and len(result.best_epochs) == 2
    torch.testing.assert_close(list(map(flat, result.model.members)), expected, rtol=0, atol=0)
