import pytest
import torch
from torch import nn

from mlp_torch import MLP, fit
from mlp_torch.activations import Tanh
from mlp_torch.backprop import NoRuleError
from mlp_torch.engine import fused
from tests.helpers import blobs, flat, make_loop, needs_triton, train

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def test_auto_takes_the_fastest_engine(device):
    assert make_loop(MLP([5, 4, 3]), *blobs(), device=device).step.name == {"cpu": "manual", "cuda": "fused"}[device]


def test_auto_falls_back_to_autograd_and_says_why():
    model = nn.Sequential(nn.Linear(5, 3), nn.Softplus())
    with pytest.warns(UserWarning, match=r"autograd, because '1' \(Softplus\) has no rule"):
        assert make_loop(model, *blobs()).step.name == "autograd"
    with pytest.raises(NoRuleError, match="Softplus"):
        make_loop(model, *blobs(), engine="manual")


def test_a_gradient_hook_is_run_not_skipped():
    model = MLP([5, 3], bias=False)
    before = flat(model)
    model[0].weight.register_hook(torch.zeros_like)
    with pytest.warns(UserWarning, match="gradient hook"):
        fit(model, *blobs(), epochs=2, optimizer="sgd")
    assert torch.equal(flat(model), before)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (MLP([5, 3]), {"clip": 1.0}, "clipping"),
        (MLP([5, 3]).double(), {}, "float32"),
        (MLP([5, 300]), {}, "300 outputs"),
        (nn.Sequential(nn.Dropout(), nn.Linear(5, 3)), {}, r"'0' \(Dropout\) breaks the order"),
    ],
)
def test_what_fused_does_not_cover_goes_to_manual(model, options, reason):
    assert make_loop(model, *blobs(), **options).step.name == "manual"
    with pytest.raises(ValueError, match=f"fused engine cannot be used.*{reason}"):
        make_loop(model, *blobs(), engine="fused", **options)


def test_fused_needs_a_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs a CUDA GPU"):
        make_loop(MLP([5, 3]), *blobs(), engine="fused", device="cpu")


@needs_triton
@pytest.mark.parametrize("fault", ["gradient", "update", "compiler"])
def test_kernels_that_fail_their_trial_are_not_used(fault, monkeypatch):
    from mlp_torch.engine.kernels import launch

    real = launch.to_triton
    if fault == "gradient":
        monkeypatch.setattr(
            launch, "to_triton", lambda f: real(Tanh.backward if f.__qualname__ == "SiLU.backward" else f)
        )
    elif fault == "update":
        monkeypatch.setattr(launch, "EPSILON", 0.1)
    else:
        monkeypatch.setattr(launch, "to_triton", lambda formula: 1 / 0)
    monkeypatch.setattr(fused, "_obstacle", lambda job, stack: None)
    model, data = MLP([5, 4, 3], "silu"), blobs(20)
    message = "could not be built" if fault == "compiler" else "differs from the manual"
    with pytest.warns(UserWarning, match=message):
        fallback = train(model, *data, epochs=2)
    assert torch.equal(fallback.members.values, train(model, *data, epochs=2, engine="manual").members.values)
    with pytest.raises(ValueError, match=message):
        make_loop(model, *data, engine="fused")
