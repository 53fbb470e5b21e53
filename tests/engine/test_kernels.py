import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mlp_torch import MLP
from mlp_torch.activations import ACTIVATIONS
from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.engine.kernels.tile_sizes import MOST_SHARED_BYTES, TILES
from mlp_torch.runtime import gpu_precision
from tests.helpers import blobs, make_loop, needs_triton, train

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def test_every_kernel_compiles_without_spilling_and_fits_a_consumer_card():
    assert len(LOSS_RULES) >= len(ACTIVATIONS)  # or the program's pairing would miss an activation
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engine.compile_kernels"]
    programs = [
        subprocess.Popen([*command, capability], env=environment, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
        for capability in ("80", "90")
    ]
    for printed in [program.communicate()[0] for program in programs]:
        binaries, usual = json.loads(printed).values()
        assert {(binary["kernel"], binary["PRECISION"]) for binary in binaries} == TILES.keys()
        assert [binary for binary in binaries if binary["spilled"] or binary["shared"] > MOST_SHARED_BYTES] == []
        assert usual == 5  # one per launch of a step: neither its slot nor a short batch compiles again


@pytest.mark.cuda
def test_tanh_is_accurate_near_zero_and_far_from_it():
    z = torch.cat([torch.logspace(-8, 2, 40), -torch.logspace(-8, 2, 40)])
    model = torch.nn.Sequential(torch.nn.Linear(1, 80, bias=False), torch.nn.Tanh())
    model[0].weight.data = z[:, None].clone()
    # With a target of 0 and a summed squared error, SGD's first momentum is the gradient 2a(1 − a²).
    loss = torch.nn.MSELoss(reduction="sum")
    loop = make_loop(model, torch.ones(1, 1), torch.zeros(1, 80), loss, optimizer="sgd", epochs=2, engine="fused")
    loop.run(1)
    a, found = z.double().tanh(), loop.members.moments[0, 0, :80].cpu().double()
    near = z.abs() < 1
    torch.testing.assert_close(found[near], (2 * a * (1 - a * a))[near], rtol=2e-6, atol=0)
    torch.testing.assert_close(found, 2 * a * (1 - a * a), rtol=0, atol=2e-6)


def test_tf32_gives_one_steps_gradients_to_its_rounding(gpu):
    model, data = MLP([100, 256, 256, 3], "tanh"), blobs(256, 100)
    options = {"optimizer": "sgd", "epochs": 1, "batch_size": 256, "lr": 1.0, "device": "cuda"}
    start = make_loop(model, *data, engine="autograd", **options).members.values
    exact = train(model, *data, engine="autograd", **options)
    with gpu_precision("tf32"):
        rounded = train(model, *data, engine="fused", **options)
    error = (rounded.members.values - exact.members.values).norm() / (exact.members.values - start).norm()
    assert 1e-6 < error < 1e-2
