import copy

import pytest
import torch
from torch import nn

from mlp_torch import MLP, ManualBackward, Rule
from mlp_torch.backprop import NoRuleError


def gradients(inner, x):
    """Of a network with autograd's layers on both sides of `inner`."""
    torch.manual_seed(1)
    outer = nn.Sequential(nn.Linear(3, 3), inner, nn.ReLU(inplace=True), nn.Linear(2, 1)).to(x.device, x.dtype)
    x = x.clone().requires_grad_()
    return torch.autograd.grad(outer(x).square().sum(), [x, *outer.parameters()])


@pytest.mark.parametrize("model", [MLP([3, 8, 2], "gelu", 0.3), nn.Linear(3, 2)], ids=["mlp", "one layer"])
def test_matches_autograd_inside_a_larger_network(model, device):
    x = torch.randn(2, 5, 3, dtype=torch.float64, device=device)
    torch.testing.assert_close(gradients(ManualBackward(model), x), gradients(model, x), rtol=0, atol=1e-10)


def test_the_rules_are_what_runs():
    class Blocked(Rule):
        def forward(self, layer, z):
            return z.relu(), None

        def backward(self, layer, saved, grad):
            return torch.zeros_like(grad)

    model = MLP([3, 8, 2])
    ManualBackward(model, {nn.ReLU: Blocked})(torch.randn(5, 3)).sum().backward()
    assert not model[0].weight.grad.any()
    assert model[2].weight.grad.any()


def test_shares_keys_weights_and_mode_and_copies_whole():
    model, x = MLP([3, 8, 2], dropout=0.5), torch.randn(5, 3)
    wrapped = ManualBackward(model).eval()
    assert list(wrapped.state_dict()) == list(model.state_dict())
    assert not model.training
    twin = copy.deepcopy(wrapped)
    wrapped.load_state_dict(MLP([3, 8, 2], dropout=0.5).state_dict())
    assert torch.equal(wrapped(x), model(x))
    assert not torch.equal(twin(x), model(x))
    twin(x).sum().backward()
    assert model[0].weight.grad is None
    assert all(parameter.grad is not None for parameter in twin.parameters())


@pytest.mark.not_simulated
def test_autocast_is_as_accurate_as_autograds(device):
    model, x = MLP([16, 32, 4], "tanh").to(device), torch.randn(64, 16, device=device)

    def gradient(network, half):
        with torch.autocast(device, torch.bfloat16, enabled=half):
            loss = network(x).float().square().mean()
        return torch.autograd.grad(loss, model[0].weight)[0]

    exact = gradient(model, False)
    ours, theirs = ((gradient(network, True) - exact).norm() for network in (ManualBackward(model), model))
    assert 0 < ours < 2 * theirs


def test_functional_call_uses_the_weights_it_is_given():
    model, x = MLP([3, 8, 2]), torch.randn(5, 3)
    given = {name: torch.randn_like(p, requires_grad=True) for name, p in model.named_parameters()}
    found, expected = (
        torch.autograd.grad(torch.func.functional_call(network, given, x).square().sum(), list(given.values()))
        for network in (ManualBackward(model), model)
    )
    torch.testing.assert_close(found, expected)


def test_a_gradient_penalty_raises_instead_of_counting_as_zero():
    x = torch.randn(5, 3, requires_grad=True)
    output = ManualBackward(MLP([3, 8, 1], "tanh"))(x).sum()
    (slope,) = torch.autograd.grad(output, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        (output + slope.square().sum()).backward()


def test_a_weight_changed_before_backward_is_noticed():
    model = MLP([3, 8, 2])
    output = ManualBackward(model)(torch.randn(5, 3))
    nn.init.zeros_(model[2].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_an_uncovered_model_is_refused_at_once():
    with pytest.raises(NoRuleError, match="Softplus"):
        ManualBackward(nn.Sequential(nn.Softplus()))
