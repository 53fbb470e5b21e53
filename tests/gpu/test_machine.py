"""GPUs that are nearly full, and machines with several."""

import pytest
import torch

from mlp_torch import MLP, fit
from mlp_torch.lightning.cluster import Cluster
from mlp_torch.recipe import Recipe
from tests.helpers import blobs, needs_triton

pytestmark = pytest.mark.usefixtures("folder")


def test_only_free_memory_counts(simulated):
    simulated.taken_by_others = simulated.memory - 300_000
    with pytest.raises(ValueError, match=r"cuda:0 has 0\.000\d+ GB free; use narrower layers"):
        fit(MLP([5, 200, 200, 3]), *blobs())
    assert "a batch at a time" in fit(MLP([100, 3]), *blobs(500, 100), epochs=1).engine_reason


def test_running_out_of_memory_gives_a_remedy(gpu):
    class Greedy(torch.nn.Linear):
        def forward(self, x):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 900.00 GiB.")

    with pytest.raises(torch.OutOfMemoryError, match="the GPU ran out of memory; use a smaller batch"):
        fit(Greedy(5, 3), *blobs())


@needs_triton
def test_running_out_of_memory_at_any_stage_is_one_line_on_the_command_line(simulated, cli, monkeypatch):
    monkeypatch.setattr("mlp_torch.memory.memory_size", lambda device: 1e12)  # as if another program came just after
    for free in (1_000, 30_000, 100_000):
        simulated.taken_by_others = simulated.memory - free
        error = cli("train xor --hidden 32 --epochs 1", 1).err
        assert "error: the GPU ran out of memory; lower --batch-size" in error and "note:" not in error


@needs_triton
@pytest.mark.parametrize("engine", ["fused", "manual"])
def test_only_the_gpu_that_was_asked_for_is_used(simulated, engine):
    result = fit(MLP([5, 4, 3], dropout=0.1), *blobs(20), epochs=1, device="cuda:2", engine=engine)
    assert (result.device, simulated.used, torch.cuda.current_device()) == (torch.device("cuda:2"), {2}, 0)


def test_one_gpus_name_with_several_devices_is_refused(simulated, cli):
    assert "CUDA_VISIBLE_DEVICES=2,3" in cli("train xor --device cuda:2 --devices 2", 1).err
    assert not simulated.used


def test_a_slurm_task_takes_its_own_gpu_and_must_see_the_others(simulated, monkeypatch):
    for name, value in {"NTASKS": "8", "NTASKS_PER_NODE": "4", "PROCID": "7", "LOCALID": "3"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    cluster = Cluster.of(Recipe(devices=4, nodes=2))
    assert cluster.device("auto") == torch.device("cuda:3")
    simulated.count = 1  # as after --gpus-per-task 1
    with pytest.raises(ValueError, match="--gpus-per-node 4, without --gpus-per-task"):
        cluster.device("auto")
