"""PointNet's plain rules against autograd, and the shortcuts of training against the plain rules."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mlp_torch import ManualBackward, MaskedMaxPool, PointNet, backpropagate, losses
from mlp_torch.activations import ACTIVATIONS
from mlp_torch.backprop import sparse
from mlp_torch.backprop.points import MaxPoolRule
from mlp_torch.backprop.registry import layers_of
from mlp_torch.backprop.shortcuts import LINEAR_POOL, shortened
from mlp_torch.masked import MaskedSequential, ZeroPadding
from tests.helpers import assert_matches_autograd, padded_clouds, random_pointnet

LOSS, Y = losses.CrossEntropyLoss(), torch.arange(5) % 3


def assert_shortcuts_match(model, points, mask, device):
    model, points, y = model.to(device, torch.float64), points.to(device, torch.float64), Y.to(device)
    mask, twin = mask if mask is None else mask.to(device), copy.deepcopy(model)
    torch.manual_seed(1)
    tape = backpropagate(twin, LOSS, (points, mask), y)
    torch.manual_seed(1)
    value = LOSS(ManualBackward(model)(points.requires_grad_(), mask), y)
    value.backward()
    found = (value, points.grad, {name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    torch.testing.assert_close(found, (tape.loss, tape.grad_input, tape.grads), rtol=0, atol=1e-10)


def test_random_pointnets(device):
    for seed in range(60):
        model = random_pointnet(seed)
        points, mask = padded_clouds(channels=model.arguments["point_sizes"][0])
        mask[0] &= seed % 5 > 0  # sometimes a cloud without a point
        x = (points, mask) if seed % 4 else (torch.randn_like(points), None)
        assert_matches_autograd(copy.deepcopy(model), LOSS, x, Y, device)
        assert_shortcuts_match(model, *x, device)


@pytest.mark.parametrize("activation", [*(a.module() for a in ACTIVATIONS.values()), nn.LeakyReLU(-2)], ids=str)
@pytest.mark.parametrize("budget", [3 * 7, 3 * 40, 3 * 150, 2**20], ids=lambda values: f"{values // 3} points at once")
def test_the_sparse_rule_with_ties_and_in_any_chunks(activation, budget, device, monkeypatch):
    monkeypatch.setitem(sparse.VALUES_AT_ONCE, device, budget)
    model, (points, mask) = (
        MaskedSequential(ZeroPadding(), nn.Linear(3, 3), activation, MaskedMaxPool()),
        padded_clouds(5, 67),
    )
    model[1].bias.data[0] = -4  # a channel whose every z is negative, where GELU and SiLU fall as z rises
    assert shortened(layers_of(model))[-1].rule is LINEAR_POOL
    assert_shortcuts_match(model, points.round(), mask, device)


@pytest.mark.parametrize(("norm", "used"), [(None, True), ("layer", True), ("head", True), ("batch", False)])
def test_it_is_used_without_batch_norm_and_never_on_a_tape(norm, used):
    model = PointNet([3, 4, 8], [8, 3], norm=norm)
    assert any(layer.rule is LINEAR_POOL for layer in shortened(layers_of(model))) == used
    assert MaskedMaxPool in [type(node.module) for node in backpropagate(model, LOSS, padded_clouds(), Y).nodes]


def test_a_rule_of_the_users_own_is_kept():
    class Mine(MaxPoolRule):
        pass

    layers = shortened(layers_of(PointNet([3, 8], [8, 3]), {MaskedMaxPool: Mine}))
    assert Mine in [type(layer.rule) for layer in layers]


def test_the_pooled_layers_activations_are_never_held_whole():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        ManualBackward(PointNet([3, 16, 1024], [1024, 3]))(torch.randn(16, 512, 3)).sum().backward()
    assert max(sizes) <= 16 * 512 * 1024 / 8


def test_a_nan_point_shows_in_the_output():
    points = torch.randn(2, 100, 3)
    points[1, 77] = torch.nan
    assert ManualBackward(PointNet([3, 8], [8, 3]))(points).isnan().any(1).tolist() == [False, True]


@pytest.mark.parametrize("norm", [None, "batch"])
def test_under_autocast(norm):
    model, x = PointNet([3, 16, 32], [32, 3], "tanh", norm=norm, rotate="z").train(), padded_clouds(16, 6)
    grads = []
    for network in (ManualBackward(model), model):
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            value = network(*x).float().square().sum()
        grads.append(torch.cat([g.flatten() for g in torch.autograd.grad(value, list(model.parameters()))]))
    assert (grads[0] - grads[1]).norm() < 0.1 * grads[1].norm()
