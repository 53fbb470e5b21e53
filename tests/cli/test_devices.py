"""Two CPU processes over gloo on loopback, against one."""

import csv
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from mlp_torch import checkpoint, load
from tests.helpers import flat

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tested on Linux only")

COMMAND = [sys.executable, "-m", "mlp_torch"]
# 81 training rows in batches of 20 and one of a single row, which leaves a process with none; 9 validation rows.
TRAIN = "train data.npz --hidden 8 --dropout 0 --batch-size 20 --device cpu"


@pytest.fixture(autouse=True)
def data(folder):
    x = np.random.default_rng(0).normal(size=(90, 4))
    np.savez("data.npz", x=x, y=(x[:, 0] > 0.5) + 1 * (x[:, 1] > 1))


def history(name):
    with open(f"{name}/metrics.csv") as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def assert_same_run(found, expected):
    assert history(found) == [pytest.approx(epoch, rel=1e-4) for epoch in history(expected)]
    torch.testing.assert_close(*(flat(load(f"{name}/model.ckpt")) for name in (found, expected)), rtol=0, atol=1e-5)


def test_they_give_one_processs_gradient(cli):
    """After one step of SGD the momentum is the gradient."""
    line = f"{TRAIN} --batch-size 81 --epochs 1 --optimizer sgd --class-weight balanced"
    cli(f"{line} --out one --engine autograd")
    assert "manual on cpu, 2 processes" in cli(f"{line} --out two --devices 2").out
    one, two = (checkpoint.read(f"{name}/last.ckpt")["training"]["loop"]["tensors"][2][0] for name in ("one", "two"))
    assert one.norm() > 0.1
    torch.testing.assert_close(two, one, rtol=0, atol=1e-6)
    assert "RANK" not in os.environ and not torch.distributed.is_initialized()


def test_under_a_launcher_on_two_machines_they_train_the_same_model(cli):
    """Started with SLURM's variables, both on this machine."""
    line = f"{TRAIN} --epochs 25 --lr 0.03 --clip 0.5 --members 2 --engine autograd"
    cli(f"{line} --out one")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0", "OMP_NUM_THREADS": "1", **address}
    processes = [
        subprocess.Popen(
            [*COMMAND, *f"{line} --nodes 2 --out two".split()],
            env=os.environ | job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    first, second = (process.communicate(timeout=120)[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert "autograd on cpu, 2 processes" in first and "engine" not in second
    assert_same_run("two", "one")


def test_sigterm_saves_and_resuming_ends_as_an_unbroken_run(cli):
    line = f"{TRAIN} --epochs 40 --dropout 0.2 --norm batch --devices 2"
    process = subprocess.Popen([*COMMAND, *f"{line} --out cut".split()])
    while process.poll() is None and not Path("cut/last.ckpt").exists():
        time.sleep(0.002)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 143
    cli(f"{line} --out cut --resume"), cli(f"{line} --out whole")
    assert Path("cut/model.ckpt").read_bytes() == Path("whole/model.ckpt").read_bytes()


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        ("--nodes 2", {}, "need a launcher"),
        ("", {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4"}, "torchrun started 4 processes"),
        ("--devices 2 --engine fused", {}, "needs all the data on one device"),
        ("--devices 2 --device cuda:1", {}, "CUDA_VISIBLE_DEVICES=1,2"),
        ("--devices 2", {"SLURM_NTASKS": "2"}, "--ntasks-per-node 2"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(cli, monkeypatch, options, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert words in cli(f"{TRAIN} {options}", 1).err
