"""Norms and PointNets through `fit` and `MLPModule`."""

import copy

import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

from mlp_torch import MLP, PointNet, fit
from mlp_torch.lightning import MLPModule
from tests.helpers import assert_same_trajectory, blobs, padded_clouds, train

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def case(kind, norm, rows):
    if kind == "mlp":
        x, y = blobs(rows)
        return MLP([5, 8, 3], "tanh", norm=norm).double(), (x.double(),), y
    model = PointNet([3, 6, 8], [8, 6, 3], "tanh", norm=norm).double()
    return model, padded_clouds(rows, dtype=torch.float64), torch.arange(rows) % 3


@pytest.mark.parametrize("kind", ["mlp", "pointnet"])
@pytest.mark.parametrize("norm", [None, "batch", "layer"])
def test_fit_follows_autograd_with_a_last_batch_of_one(kind, norm, device):
    model, x, y = case(kind, norm, 17)
    options = {"epochs": 3, "batch_size": 8, "members": 2, "optimizer": "sgd", "lr": 0.05, "device": device}
    found, expected = (train(model, x, y, None, (x, y), engine=e, **options) for e in ("auto", "autograd"))
    assert found.step.name == "manual"
    assert_same_trajectory(found, expected)
    torch.testing.assert_close(*(loop.trained(model).state_dict() for loop in (found, expected)))


@pytest.mark.parametrize("kind", ["mlp", "pointnet"])
@pytest.mark.parametrize("norm", [None, "batch"])
def test_mlp_module_follows_autograd_with_a_last_batch_of_one(kind, norm, folder):
    (model, x, y), states = case(kind, norm, 17), []
    loader = DataLoader(TensorDataset(*x, y), 8)
    for gradients in ("manual", "autograd"):
        module = MLPModule(copy.deepcopy(model), gradients=gradients, optimizer="sgd", lr=0.05)
        trainer = Trainer(max_epochs=2, devices=1, precision="64-true", logger=False, enable_progress_bar=False)
        trainer.fit(module, loader, loader)
        assert all(layer.training for layer in module.modules())
        states.append(MLPModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).state_dict())
    torch.testing.assert_close(*states)


def test_turns_and_jitter_do_not_depend_on_the_blocks(device):
    model, x = PointNet([3, 8], [8, 3], rotate="all", jitter=0.1), padded_clouds(12)
    found = [train(model, x, torch.arange(12) % 3, epochs=4, block=n, device=device).members.values for n in (1, 3)]
    assert torch.equal(*found)


def test_bad_clouds_are_named():
    model, (points, mask), y = case("pointnet", None, 6)
    with pytest.raises(ValueError, match="x holds NaN at row"):
        fit(model, (points, torch.ones_like(mask)), y)
    with pytest.raises(ValueError, match="x holds NaN at row"):
        fit(model, (points, None), y)
    mask[2] = False
    with pytest.raises(ValueError, match="cloud 2 of x has no real point"):
        fit(model, (points, mask), y)


def test_batch_norm_refuses_batches_of_one():
    with pytest.raises(ValueError, match="batch norm needs at least two rows in a batch"):
        fit(*case("mlp", "batch", 6), batch_size=1)
