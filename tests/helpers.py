"""Cases built from the library's own tables, and ways to train on them."""

import copy
import random
from importlib.util import find_spec
from itertools import pairwise

import pytest
import torch
from torch import nn

from mlp_torch import PointNet, backpropagate, losses
from mlp_torch.activations import ACTIVATIONS
from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.engine.job import Job
from mlp_torch.engine.loop import Loop
from mlp_torch.recipe import ROTATIONS
from mlp_torch.runtime import arguments
from mlp_torch.settings import Settings

FUSED_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
ENGINES = ["autograd", "manual", pytest.param("fused", marks=needs_triton)]


def loss_id(kind):
    return kind.__name__ if kind in losses.LOSSES.values() else f"nn.{kind.__name__}"


every_loss = pytest.mark.parametrize("kind", LOSS_RULES, ids=loss_id)


def target_for(kind, rows, outputs, dtype=torch.float32):
    """A valid target for scores of shape (*rows, outputs)."""
    formula = LOSS_RULES[kind].formula
    if not formula.classifies:
        return torch.randn(*rows, outputs, dtype=dtype)
    if kind is nn.BCEWithLogitsLoss:
        return torch.rand(*rows, outputs, dtype=dtype)
    return torch.randint(2 if outputs == 1 and formula.link != "softmax" else outputs, rows)


def random_layers(chance, width):
    """Each kind of layer that has a rule, with options other than the defaults."""
    activation = chance.choice(list(ACTIVATIONS.values()))
    return chance.choice(
        [
            [activation.module()],
            [activation.module(), nn.Dropout(chance.choice([0, 0.3, 0.5]))],
            [nn.LeakyReLU(0.3, inplace=True)],
            [nn.Sequential(nn.ReLU(inplace=True), nn.Sequential(nn.Linear(width, width)))],
            [chance.choice([nn.Softmax, nn.LogSoftmax])(chance.choice([0, -1]))],
            [nn.Flatten(-1)],
            [nn.LayerNorm(width, 0.1, chance.random() < 0.7, chance.random() < 0.7)],
        ]
    )


def random_case(seed, kind, corners):
    """A seeded model, loss, x and y."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    sizes, layers = [chance.randint(1, 7) for _ in range(chance.randint(2, 6))], []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs, bias=chance.random() < 0.8), *random_layers(chance, outputs)]
    model = nn.Sequential(*layers, nn.Linear(sizes[-1], outputs := chance.randint(1, 4)))
    rows = chance.choice([(1,), (20,), (2, 3)]) if LOSS_RULES[kind].class_axis == -1 else (5,)
    x = torch.randn(*rows, sizes[0])
    if corners:  # small whole numbers put many pre-activations and margins exactly on 0 and 1
        x = x.round()
        for parameter in model.parameters():
            parameter.data = torch.randint(-1, 2, parameter.shape).float()
    loss = kind(reduction=chance.choice(["mean", "sum"]))
    return model, loss, x, target_for(kind, rows, outputs)


def padded_clouds(clouds=5, points=12, channels=3, dtype=torch.float32):
    """Points and a mask. The padding is NaN and lies anywhere, and the last cloud has a single point."""
    mask = torch.rand(clouds, points) < 0.7
    mask[:, 1], mask[-1] = True, torch.arange(points) == 1
    return torch.randn(clouds, points, channels, dtype=dtype).masked_fill(~mask[..., None], torch.nan), mask


def random_pointnet(seed):
    """A seeded PointNet with any options, whose norms have moved from where they start."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [chance.choice([3, 6]), *(chance.randint(2, 7) for _ in range(chance.randint(1, 3)))]
    changes = chance.choice([{}, {"rotate": chance.choice(ROTATIONS), "jitter": 0.1, "normals": sizes[0] == 6}])
    norm, activation = chance.choice([None, "batch", "layer", "head"]), chance.choice(list(ACTIVATIONS))
    model = PointNet(
        sizes, [sizes[-1], 5, 3], activation, chance.choice([0, 0.3]), norm, chance.random() < 0.8, **changes
    )
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.LayerNorm):
            for tensor in filter(torch.is_floating_point, layer.state_dict().values()):
                tensor.uniform_(0.5, 1.5)
    return model.train(chance.random() < 0.7)


def assert_matches_autograd(model, loss, x, y, device="cpu", **options):
    """In float64: the loss, every gradient, and the running statistics afterwards."""
    model, loss = model.to(device, torch.float64), loss.to(device, torch.float64)
    x, *mask, y = (t.to(device, torch.float64 if t.is_floating_point() else None) for t in (*arguments(x), y))
    twin = copy.deepcopy(model)
    torch.manual_seed(1)  # the same dropout masks for both
    tape = backpropagate(model, loss, (x, *mask), y, **options)
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.manual_seed(1)
    value = loss(twin(x.requires_grad_().clone(), *mask), y)
    trained = {name: p for name, p in twin.named_parameters() if p.requires_grad}
    grad_x, *grads = torch.autograd.grad(value, [x, *trained.values()])
    expected = (value, grad_x, dict(zip(trained, grads, strict=True)), twin.state_dict())
    torch.testing.assert_close(
        (tape.loss, tape.grad_input, tape.grads, model.state_dict()), expected, rtol=0, atol=1e-10
    )


def blobs(rows=90, features=5, classes=3):
    y = torch.arange(rows) % classes
    return torch.randn(rows, features) + 2 * torch.randn(classes, features)[y], y


def make_loop(model, x, y, loss=None, validation=0, **settings):
    settings.setdefault("device", FUSED_DEVICE)
    return Loop(Job(copy.deepcopy(model), x, y, loss, validation, Settings(**settings)))


def train(model, x, y, loss=None, validation=0, block=10**6, **settings):
    """The finished loop, run without Lightning on a copy of the model."""
    loop = make_loop(model, x, y, loss, validation, **settings)
    while not loop.finished:
        loop.run(block)
    return loop


def flat(model):
    return torch.cat([p.detach().flatten().cpu() for p in model.parameters()])


def assert_same_trajectory(found, expected):
    """Weights agree to rounding, relative to how far they moved, and so does every epoch's record."""
    start = make_loop(
        expected.job.model,
        expected.job.training.x,
        expected.job.training.y,
        expected.job.loss,
        0,
        members=expected.job.settings.members,
        engine="autograd",
    ).members.values.cpu()
    tolerance = 1e-10 if expected.job.dtype == torch.float64 else 1e-4
    moved = (expected.members.best[0].cpu() - start).norm(dim=1)
    assert (moved > 0).all()
    assert ((found.members.best[0] - expected.members.best[0]).cpu().norm(dim=1) <= tolerance * moved).all()
    assert found.history == [pytest.approx(epoch, rel=tolerance, abs=tolerance / 100) for epoch in expected.history]
