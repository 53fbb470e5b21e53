import itertools

import pytest
import torch
from torch import nn

from mlp_torch import MLP, ManualBackward, backpropagate, losses
from tests.helpers import assert_matches_autograd


def around(norm):
    for tensor in filter(torch.is_floating_point, norm.state_dict().values()):
        tensor.uniform_(-1, 2).abs_()
    return nn.Sequential(nn.Linear(3, 4), norm, nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.parametrize("rows", [(6,), (2, 4)], ids=["rows", "sequences"])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_with_every_option(rows, training, device):
    for options in itertools.product([0.3, None], [True, False], [True, False]):
        model = around(nn.BatchNorm1d(4, 0.01, *options)).train(training)
        for _ in range(2):
            assert_matches_autograd(model, losses.MSELoss(), torch.randn(*rows, 3), torch.randn(*rows, 2), device)


@pytest.mark.parametrize("shape", [4, (2, 4), (5, 2, 4)])
def test_layer_norm_with_every_option(shape, device):
    for options in itertools.product([True, False], repeat=2):
        model = around(nn.LayerNorm(shape, 0.01, *options))
        assert_matches_autograd(model, losses.MSELoss(), torch.randn(5, 2, 3), torch.randn(5, 2, 2), device)


def test_one_row_is_refused_in_training_as_torch_refuses_it():
    case = (MLP([3, 4, 2], norm="batch"), losses.MSELoss(), torch.randn(1, 3), torch.randn(1, 2))
    with pytest.raises(ValueError, match="at least two rows in training"):
        backpropagate(*case)
    assert_matches_autograd(case[0].eval(), *case[1:])


@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_under_autocast(norm):
    model, x = MLP([8, 32, 2], "tanh", norm=norm), torch.randn(64, 8)
    with torch.autocast("cpu"):
        losses_ = [network(x).float().square().sum() for network in (ManualBackward(model), model)]
    for found, expected in zip(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses_), strict=True):
        assert found.dtype == torch.float32 and (found - expected).norm() < 0.03 * expected.norm()
