"""Data that is read a batch at a time."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from mlp_torch import MLP, DivergedError, PointNet, fit, load, memory
from mlp_torch.data import arrays
from mlp_torch.data.disk import DiskRows
from tests.helpers import blobs, flat, padded_clouds


def mapped(array, name="x.npy"):
    np.save(name, array)
    return np.load(name, mmap_mode="r")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"members": 2, "clip": 0.3, "patience": 1, "lr": 0.5},
        {"optimizer": "sgd", "engine": "autograd", "validation": 0},
    ],
)
def test_it_follows_the_block_loop(options, folder):
    model, (x, y) = MLP([5, 8, 3], "tanh", norm="layer").double(), blobs()
    options = {"epochs": 6, "batch_size": 16, "device": "cpu"} | options
    whole, streamed = fit(copy.deepcopy(model), x, y, **options), fit(model, mapped(x), y, stream=True, **options)
    assert (streamed.engine, streamed.best_epochs) == (whole.engine, whole.best_epochs)
    assert streamed.history == [pytest.approx(epoch, rel=1e-6) for epoch in whole.history]
    torch.testing.assert_close(flat(streamed.model), flat(whole.model), rtol=0, atol=1e-6)


def test_padded_clouds_and_stock_callbacks(folder, device):
    (points, mask), stop = padded_clouds(30), EarlyStopping("val_loss", min_delta=9, patience=2)
    model, y = PointNet([3, 8], [8, 3]), torch.arange(30) % 3
    assert len(fit(model, (mapped(points), mask), y, stream=True, callbacks=stop, device=device).history) == 3


def test_faults_are_named(folder):
    x, y = blobs()
    with pytest.raises(DivergedError):
        fit(MLP([5, 8, 5]), 1e3 * x, x, stream=True, optimizer="sgd", lr=1.0, scale=False)
    x[77, 2] = torch.nan
    with pytest.raises(ValueError, match="NaN at row 77, column 2"):
        fit(MLP([5, 3]), mapped(x), y, stream=True)


@pytest.mark.parametrize("source", ["X_all.npy", "all.npz"])
def test_the_command_line_never_holds_a_file_that_is_too_large(source, cli, monkeypatch):
    x, y = (tensor.numpy() for tensor in blobs(20_000, 500))
    np.save("X_all.npy", x), np.save("y_all.npy", y), np.savez("all.npz", x=x, y=y)
    line = f"train {source} --hidden 8 --epochs 1 --batch-size 256 --dropout 0 --device cpu"
    cli(f"{line} --out whole")
    monkeypatch.setattr(arrays, "MAPPED_BYTES", 2**20)
    monkeypatch.setattr(memory, "memory_size", lambda device: x.nbytes)
    tracemalloc.start()  # which sees NumPy's arrays, and so all that is read
    printed = cli(f"{line} --out streamed").out + cli(f"evaluate streamed/model.ckpt {source}").out
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert "a batch at a time" in printed and "100.00% on 20,000 rows" in printed and peak < x.nbytes / 2
    torch.testing.assert_close(*(flat(load(f"{name}/model.ckpt")) for name in ("streamed", "whole")))
    assert isinstance(arrays.read_arrays(arrays.Path(source), True, None, 1).x, DiskRows)
