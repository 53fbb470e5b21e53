"""The check that the kernels undergo on first use passes right ones and fails wrong ones, in both precisions."""

import pytest
import torch

from mlp_torch import MLP, losses
from mlp_torch.activations import ReLU
from mlp_torch.backprop.registry import layers_of
from mlp_torch.engine import kernel_check
from mlp_torch.engine.job import Job
from mlp_torch.engine.stack import as_stack
from mlp_torch.runtime import gpu_precision
from mlp_torch.settings import Settings
from mlp_torch.softmax import softmax
from tests.helpers import blobs, needs_triton

pytestmark = [needs_triton, pytest.mark.usefixtures("gpu")]


@pytest.fixture(params=["tf32", "float32"], autouse=True)
def precision(request):
    with gpu_precision(request.param):
        yield


def first_mistake(sizes, activation="relu", **options):
    from mlp_torch.engine.kernels.launch import FusedStep

    job = Job(MLP(sizes, activation), *blobs(16, sizes[0], sizes[-1]), None, 0, Settings(device="cuda", **options))
    stack = as_stack(job, layers_of(job.members.networks[0]), layers_of(job.loss)[0])
    with torch.no_grad():
        return kernel_check.first_mistake(job, stack, FusedStep)


@pytest.mark.parametrize(("activation", "depth"), [("relu", 24), ("sigmoid", 12)])
def test_right_kernels_pass_at_any_depth(activation, depth):
    assert first_mistake([32] * (1 + depth) + [3], activation) is None


def steeper(z, grad_a):
    return torch.where(z <= 0, 0.0, 1.01 * grad_a)


def leaking(z):
    return torch.where(z <= 0, 0.01 * z, z)


def overconfident(s, y):
    return softmax(1.01 * s) - y


@pytest.mark.parametrize(
    ("right", "wrong", "found"),
    [
        (ReLU.backward, steeper, "layer 1's slope"),
        (ReLU.value, leaking, "layer 1's output"),
        (losses.CrossEntropyLoss.backward, overconfident, "the loss's gradient"),
    ],
)
def test_a_formula_that_is_wrong_by_one_percent_is_found(right, wrong, found, monkeypatch):
    from mlp_torch.engine.kernels import launch

    compiled = launch.to_triton
    monkeypatch.setattr(launch, "to_triton", lambda formula: compiled(wrong if formula is right else formula))
    assert first_mistake([32, 32, 3]) == found


@pytest.mark.parametrize(
    ("kernel", "argument", "change", "found"),
    [
        ("_backward", "weight", lambda weight: 1.02 * weight, "layer 1's gradient"),
        ("_forward", "BIAS", lambda _: False, "layer 1's"),
        ("_update", "batch", lambda rows: rows - 1, "the gradient of '0.weight'"),
        ("_update", "BETA2", lambda _: 0.99, "the optimizer's update of '0.weight'"),
    ],
)
def test_a_mistake_far_from_the_loss_is_found(kernel, argument, change, found, monkeypatch):
    """In the first of 12 hidden layers, whose gradients have all but vanished. The update is one launch for all."""
    from mlp_torch.engine.kernels.launch import FusedStep

    bind = getattr(FusedStep, kernel)

    def spoilt(step, *where):
        launch = bind(step, *where)
        if kernel != "_update" and where[0] != (kernel == "_backward"):
            return launch
        return lambda slot: launch(slot=slot, **{argument: change(launch.keywords[argument])})

    monkeypatch.setattr(FusedStep, kernel, spoilt)
    assert first_mistake([32] * 13 + [3], "sigmoid").startswith(found)
