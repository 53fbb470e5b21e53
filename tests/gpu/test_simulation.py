"""The simulated GPU finds the faults that it is there for. Each test puts one into the package."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from mlp_torch import MLP, fit, load
from mlp_torch.data.clouds.scaling import CloudScaler
from mlp_torch.engine import capture
from mlp_torch.engine.stack import ChunkLoss
from tests.gpu.simulation.machine import SimulatedFault
from tests.helpers import blobs

pytestmark = pytest.mark.usefixtures("simulated")


def test_a_graph_that_uses_the_streams_workspace(monkeypatch):
    monkeypatch.setattr(capture, "_own_workspace", nullcontext)
    with pytest.raises(SimulatedFault, match="cuBLAS workspace had been freed"):
        fit(MLP([5, 3]), *blobs(), engine="manual")


def test_an_example_that_mixes_devices(monkeypatch):
    predictor = load(Path(__file__).parents[1] / "format1/pointnet.ckpt").cuda()
    monkeypatch.setattr(CloudScaler, "example", lambda self: self.mean + torch.arange(4)[:, None] * self.scale)
    with pytest.raises(RuntimeError, match="found cuda:0 and cpu"):
        predictor.example(1)


@pytest.mark.parametrize(
    "read",
    [torch.Tensor.tolist, torch.Tensor.cpu, lambda t: bool(t.any()), lambda t: t[t > 0], lambda t: torch.ones(2).to(t)],
)
def test_a_read_back_or_an_upload_during_capture(read, monkeypatch):
    monkeypatch.setattr(ChunkLoss, "after", lambda loss: read(loss.scores))
    with pytest.raises(ValueError, match="not permitted when stream is capturing"):
        fit(MLP([5, 3]), *blobs(), engine="manual")


def test_a_graph_that_outlives_its_tensors():
    held = [torch.zeros(3, device="cuda")]
    replay = capture.captured(lambda: held[0].add_(1))
    replay()
    assert held.pop().tolist() == [2, 2, 2]  # capturing itself adds nothing
    with pytest.raises(SimulatedFault, match="tensors had been freed"):
        replay()


def test_two_gpus_do_not_mix_and_numpy_reaches_neither():
    first, second = torch.ones(2, device="cuda"), torch.ones(2).to("cuda:1")
    with pytest.raises(RuntimeError, match="found cuda:0 and cuda:1"):
        first + second
    with pytest.raises(TypeError, match="to numpy"):
        (first * torch.tensor(2.0)).numpy()
