"""CUDA graphs stay valid for as long as they are used, and no longer."""

import gc

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from mlp_torch import MLP, Rule, fit
from mlp_torch.backprop import registry
from mlp_torch.engine.capture import captured
from tests.helpers import blobs, flat

pytestmark = pytest.mark.usefixtures("gpu", "folder")


def trained(**options):
    torch.manual_seed(0)
    options = {"epochs": 3, "batch_size": 32, "engine": "manual"} | options
    return flat(fit(MLP([5, 8, 3], dropout=0.1), *blobs(), **options).model)


def destroy_other_graphs():
    """On every stream that torch hands out, and so on ours too."""
    matrix = torch.ones(64, 64, device="cuda")
    for _ in range(32):
        captured(lambda: matrix @ matrix)


@pytest.mark.parametrize("disturbance", [lambda: None, destroy_other_graphs, trained], ids=["cache", "graphs", "fit"])
def test_graphs_survive_what_else_happens_on_the_gpu(disturbance):
    def disturb(*_):
        disturbance()
        torch._C._cuda_clearCublasWorkspaces(), torch.cuda.empty_cache()

    assert torch.equal(trained(callbacks=LambdaCallback(on_train_epoch_end=disturb)), trained())


@pytest.mark.parametrize("options", [{}, {"engine": "autograd"}, {"stream": True}, {"members": 2}], ids=str)
def test_fit_frees_the_gpu_on_return_without_the_garbage_collector(options):
    trained(**options), gc.collect()
    before = torch.cuda.memory_allocated()
    gc.disable()
    try:
        trained(**options)
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_an_old_graph_is_not_collected_during_a_capture():
    total, calls = torch.zeros((), device="cuda"), []

    def step():
        calls.append(gc.isenabled())
        total.add_(1)

    captured(step)()
    assert (calls, gc.isenabled(), total.item()) == ([True, False], True, 2)


class Peeking(nn.Identity):
    pass


class PeekingRule(Rule):
    capturable = True  # wrongly

    def forward(self, layer, x):
        return x + 0 * x.sum().item(), None

    def backward(self, layer, saved, grad):
        return grad


def test_after_a_failed_capture_auto_trains_without_a_graph(monkeypatch):
    def run(**options):
        torch.manual_seed(0)
        return fit(nn.Sequential(MLP([5, 8, 3], dropout=0.1), Peeking()), *blobs(), epochs=3, **options)

    monkeypatch.setitem(registry.RULES, Peeking, PeekingRule())
    with pytest.warns(UserWarning, match="could not be captured in a CUDA graph.*capturing"):
        result = run()
    assert result.engine == "manual" and "without a CUDA graph" in result.engine_reason
    with pytest.raises(ValueError, match=r"could not be captured.*engine auto"):
        run(engine="manual")
    monkeypatch.setattr(PeekingRule, "capturable", False)
    assert torch.equal(flat(result.model), flat(run().model))
