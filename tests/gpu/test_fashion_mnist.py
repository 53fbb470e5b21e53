"""Real images through the whole CUDA path, with the default network. The data comes from Debian's package."""

import csv
import gzip
import struct
from pathlib import Path

import pytest

from mlp_torch import load
from tests.helpers import flat, needs_triton

SOURCE = Path("/usr/share/datasets/fashion-mnist")
pytestmark = [needs_triton, pytest.mark.skipif(not SOURCE.is_dir(), reason="dataset-fashion-mnist is not installed")]


def write_slice(folder, rows):
    """The first rows of each of the four files."""
    for path in SOURCE.glob("*.gz"):
        header, size = (16, 784) if "images" in path.name else (8, 1)
        with gzip.open(path) as file:
            content = file.read(header + rows * size)
        (folder / path.stem).write_bytes(content[:4] + struct.pack(">I", rows) + content[8:])


def losses_of(run):
    with open(f"{run}/metrics.csv") as file:
        return [float(epoch[name]) for epoch in csv.DictReader(file) for name in ("train_loss", "val_loss")]


@pytest.mark.parametrize("engine", ["fused", "manual"])
def test_a_slice_trains_as_on_the_cpu(engine, gpu, cli, folder):
    write_slice(folder, 140)  # an epoch is then one batch, whose order does not matter
    line = "train fashion-mnist --data-dir . --epochs 3 --dropout 0"
    cli(f"{line} --device cpu --out cpu")
    assert f"{engine} on cuda:0" in cli(f"{line} --device cuda --engine {engine} --out gpu").out
    assert losses_of("gpu") == pytest.approx(losses_of("cpu"), rel=5e-3)  # in TF32
    assert losses_of("gpu")[-2] < 0.9 * losses_of("gpu")[0]
    found, expected = (flat(load(f"{run}/model.ckpt")) for run in ("gpu", "cpu"))
    assert (found - expected).abs().median() < 1e-5  # where each weight has moved by about 2e-3
