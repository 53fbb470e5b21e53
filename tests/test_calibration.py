import pytest
import torch

from mlp_torch import MLP
from mlp_torch.calibration import calibrate


def scaled(factor):
    network = MLP([3, 3])
    network[0].weight.data, network[0].bias.data = factor * torch.eye(3), torch.zeros(3)
    return network


@pytest.mark.parametrize("factor", [0.5, 1, 3])
def test_finds_the_scale_that_the_labels_were_drawn_at(factor):
    x, network = 2 * torch.randn(20_000, 3), scaled(factor)
    calibrate(network, (x,), x.softmax(1).multinomial(1)[:, 0])
    torch.testing.assert_close(network[0].weight, torch.eye(3), rtol=0.03, atol=0)


def test_rows_that_are_all_right_do_not_make_it_certain():
    x, network = torch.eye(3).repeat(33, 1), scaled(1)
    calibrate(network, (x,), x.argmax(1))
    assert network(x).softmax(1).max().item() == pytest.approx(0.99 + 0.01 / 3, abs=1e-4)
