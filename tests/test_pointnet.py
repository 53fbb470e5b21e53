import copy

import pytest
import torch
from torch import nn

from mlp_torch import MLP, MaskedMaxPool, PointNet, count_parameters
from mlp_torch.augment import Augment
from mlp_torch.masked import MaskedBatchNorm
from tests.helpers import padded_clouds

every_norm = pytest.mark.parametrize("norm", [None, "batch", "layer", "head"])


def pointnet(norm=None, **options):
    return PointNet([3, 8, 16], [16, 8, 4], norm=norm, **options).double()


def test_it_is_two_mlps_and_a_pool():
    model = PointNet([3, 64, 128, 1024], [1024, 512, 256, 40])
    assert [type(part) for part in model if not isinstance(part, MLP)][-1] is MaskedMaxPool
    assert sum(isinstance(part, MLP) for part in model) == 2
    assert count_parameters(model).total == 140_672 + 666_408
    points, mask = padded_clouds()
    assert model[:-1](points, mask).shape == (5, 1024)


def test_no_linear_before_a_batch_norm_has_a_bias():
    layers = [layer for layer in pointnet("batch").modules() if isinstance(layer, nn.Linear | nn.BatchNorm1d)]
    assert [getattr(layer, "in_features", 0) > 0 and layer.bias is None for layer in layers] == [True, False] * 3 + [
        False
    ]


@every_norm
def test_shuffling_repeating_and_padding_change_nothing(norm, device):
    model, points = pointnet(norm, dropout=0.5, rotate="all").to(device), torch.randn(4, 20, 3).double().to(device)
    model(points)  # which moves the running statistics
    expected = model.eval()(points)
    padded = torch.cat(
        [torch.full_like(points[:, :7], torch.nan), points, torch.full_like(points[:, :2], torch.inf)], 1
    )
    for changed in [
        (points[:, torch.randperm(20)],),
        (torch.cat([points, points[:, :9]], 1),),
        (padded, padded.isfinite()[..., 0]),
    ]:
        torch.testing.assert_close(model(*changed), expected, rtol=0, atol=1e-12)


@every_norm
def test_padding_affects_no_gradient_or_statistic(norm, device):
    plain, points = pointnet(norm).to(device), torch.randn(4, 20, 3).double().to(device)
    model, padded = copy.deepcopy(plain), torch.cat([torch.full_like(points, torch.nan), points], 1).requires_grad_()
    plain(points.requires_grad_()).square().sum().backward()
    model(padded, padded.isfinite()[..., 0]).square().sum().backward()
    found, expected = ([m.state_dict(), [p.grad for p in m.parameters()]] for m in (model, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)
    torch.testing.assert_close(padded.grad, torch.cat([0 * points.grad, points.grad], 1))


@pytest.mark.parametrize("options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}])
def test_masked_batch_norm_is_torchs_on_the_real_points(options):
    ours, torchs = MaskedBatchNorm(3, **options).double(), nn.BatchNorm1d(3, **options).double()
    for training in (True, True, False):
        points, mask = padded_clouds(dtype=torch.float64)
        found = ours.train(training)(points.nan_to_num(9.0), mask)[mask]
        torch.testing.assert_close(
            (found, ours.state_dict()), (torchs.train(training)(points[mask]), torchs.state_dict())
        )


def test_the_pool_gives_ties_to_the_first_real_point_and_empty_clouds_nothing():
    x = torch.tensor([[[5.0], [-2], [-2]], [[1], [2], [3]]], requires_grad=True)
    pooled = MaskedMaxPool()(x, torch.tensor([[0, 1, 1], [0, 0, 0]]))
    pooled.sum().backward()
    assert (pooled.tolist(), x.grad[..., 0].tolist()) == ([[-2], [0]], [[0, 1, 0], [0, 0, 0]])


@every_norm
def test_the_critical_points_alone_give_the_same_output(norm):
    model, (points, mask) = pointnet(norm), padded_clouds(points=200, dtype=torch.float64)
    critical = model.critical_points(points, mask)
    assert model.training and (critical <= mask).all() and 1 <= critical.sum(1).min() <= critical.sum(1).max() <= 16
    torch.testing.assert_close(model.eval()(points, critical), model(points, mask))
    assert torch.equal(model.critical_points(points.flip(1), mask.flip(1)), critical.flip(1))


@pytest.mark.parametrize(("axis", "fixed"), [("x", [0]), ("y", [1]), ("z", [2]), ("all", [])])
def test_clouds_and_their_normals_turn_together(axis, fixed):
    points = torch.randn(1, 6, 7, dtype=torch.float64).expand(2000, -1, -1)
    turned = Augment(axis, normals=True)(points)
    vectors = [torch.cat([each[..., :3], each[..., 3:6]], 1) for each in (points, turned)]
    torch.testing.assert_close(*(v @ v.mT for v in vectors))
    torch.testing.assert_close(*(v[:, :3].det() for v in vectors))  # never a mirror image
    torch.testing.assert_close(turned[..., [*fixed, 6]], points[..., [*fixed, 6]])
    assert turned[..., [n for n in range(3) if n not in fixed]].mean(0).abs().max() < 0.15  # every angle alike


def test_jitter_moves_only_the_coordinates():
    moved = Augment(jitter=0.1)(torch.zeros(10, 500, 4))
    assert moved.std((0, 1)).tolist() == pytest.approx([0.1, 0.1, 0.1, 0], rel=0.05)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: PointNet([3, 8], [9, 2]), "must start with the last of point_sizes, 8"),
        (lambda: pointnet()(torch.zeros(5, 3)), r"pass points\[None\]"),
        (lambda: pointnet()(torch.zeros(2, 0, 3)), "at least one point"),
        (lambda: pointnet()(torch.zeros(2, 5, 3), torch.ones(2, 4)), r"one entry per point, of shape \(2, 5\)"),
        (lambda: PointNet([2, 4], [4, 2], rotate="z")(torch.zeros(1, 5, 2)), "at least 3 channels"),
    ],
)
def test_bad_input_is_explained(call, words):
    with pytest.raises(ValueError, match=words):
        call()
