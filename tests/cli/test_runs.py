"""A run's files are never lost, overwritten or left with weights that are not finite."""

import os
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mlp_torch import MLP, checkpoint, load
from mlp_torch.engine.loop import Loop
from mlp_torch.lightning import MLPModule
from mlp_torch.lightning.run import Run
from tests.helpers import flat

TRAIN = "train xor --hidden 8 --epochs 6"


def files(name):
    return {file.name: file.read_bytes() for file in Path(name).iterdir()}


def test_an_existing_run_is_never_overwritten(cli):
    cli(TRAIN)
    first = files("checkpoints/xor-1")
    assert "checkpoints/xor-2" in cli(f"{TRAIN} --seed 1").out
    assert "never overwritten" in cli(f"{TRAIN} --out checkpoints/xor-1", 1).err
    assert "with seed 0, not 1" in cli(f"{TRAIN} --seed 1 --out checkpoints/xor-1 --resume", 1).err
    assert "other data" in cli("train spirals --hidden 8 --epochs 6 --out checkpoints/xor-1 --resume", 1).err
    cli(f"{TRAIN} --out checkpoints/xor-1 --resume")  # finished, so there is nothing to do
    assert files("checkpoints/xor-1") == first


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_resuming_ends_as_an_unbroken_run(cli, monkeypatch, number):
    cli(f"{TRAIN} --out whole --resume")  # with nothing to resume, it starts afresh
    run = Loop.run
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "run", lambda loop, epochs: (signal.raise_signal(number), run(loop, 2))[1])
        notice = cli([*TRAIN.split(), "--out", "my [red]run"], 128 + number).err
    assert "stopped after epoch 2" in notice
    cli(shlex.split(notice.partition("To continue: ")[2])[1:])
    assert torch.equal(flat(load("my [red]run/model.ckpt")), flat(load("whole/model.ckpt")))
    assert files("my [red]run")["metrics.csv"] == files("whole")["metrics.csv"]


@pytest.mark.parametrize(("options", "kept"), [("--lr 1e4 --schedule constant", False), ("--lr 3 --warmup 0.9", True)])
def test_divergence_says_so_and_saves_only_finite_weights(cli, options, kept):
    x = np.random.default_rng(0).normal(size=(2000, 3))
    np.savez("data.npz", x=x, y=x.sum(1))
    error = cli(f"train data.npz --optimizer sgd --activation identity --out run {options}", 1).err
    assert "diverged" in error
    assert "lower learning rate" in error
    assert Path("run/model.ckpt").exists() == kept == ("best epoch before that" in error)
    assert Path("run").exists() == kept
    assert all(flat(load(path)).isfinite().all() for path in Path("run").glob("*.ckpt"))


class Code:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content | {"extra": Code()}, "tensors and plain values"),
        (lambda content: content | {"mlp_torch_format": 3}, "format 3.*upgrade"),
        (lambda content: content["weights"], "not saved by mlp_torch"),
        (lambda content: content | {"weights": {}}, "incomplete"),
    ],
)
def test_a_checkpoint_that_is_not_ours_is_refused_and_runs_no_code(cli, change, message):
    cli(f"{TRAIN} --out run")
    torch.save(change(torch.load("run/model.ckpt", weights_only=True)), "other.ckpt")
    with pytest.raises(ValueError, match=message):
        load("other.ckpt")
    assert not Path("ran").exists()


def test_the_wrong_loader_names_the_right_one(cli):
    cli(f"{TRAIN} --out run")
    with pytest.raises(ValueError, match=r"mlp_torch\.load"):
        MLPModule.load_from_checkpoint("run/model.ckpt")


def test_a_full_disk_or_an_unwritable_folder_is_found_before_training(cli, monkeypatch):
    monkeypatch.setattr(Loop, "run", None)
    Path("file").touch()
    assert "cannot write to 'file/run'" in cli(f"{TRAIN} --out file/run", 1).err
    assert "it is a file" in cli(f"{TRAIN} --out file", 1).err
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "MB free; make room" in cli(f"{TRAIN} --out runs/one", 1).err
    assert not Path("runs").exists()


def test_a_network_too_large_is_refused_before_it_is_allocated(cli, monkeypatch):
    cli(f"{TRAIN} --out run")
    content = torch.load("run/model.ckpt", weights_only=True)
    content["model"]["sizes"] = sizes = [2, 10**6, 10**6, 2]
    torch.save(content, "claims.ckpt")
    with torch.device("meta"):
        shapes = MLP(sizes, dropout=0.2).state_dict()
    torch.save(
        content | {"weights": {name: torch.zeros(()).expand(t.shape) for name, t in shapes.items()}}, "vast.ckpt"
    )
    assert "sizes disagree" in cli("predict claims.ckpt xor", 1).err
    assert "need 4,000 GB" in cli("predict vast.ckpt xor", 1).err
    assert "need 4,000 GB" in cli("check --sizes 2 1000000 1000000 2", 1).err
    assert "fewer members" in cli("train xor --members 1000 --hidden 20000 20000", 1).err


def test_a_checkpoint_from_a_gpu_loads_on_a_cpu(cli, monkeypatch):
    cli(f"{TRAIN} --out run")
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(torch.load("run/model.ckpt", weights_only=True), "gpu.ckpt")
    assert b"cuda:7" in Path("gpu.ckpt").read_bytes()
    assert cli("predict gpu.ckpt xor").out == cli("predict run/model.ckpt xor").out


@pytest.mark.parametrize("road", ["", "--stream"])
def test_a_long_epoch_is_saved_as_it_goes_and_resumed_from_the_middle(cli, monkeypatch, road):
    line = f"train spirals --hidden 8 --epochs 2 --batch-size 8 --norm batch --members 2 {road}"
    cli(f"{line} --out whole")
    save, saved = Run._save, []

    def save_and_stop(run):
        save(run)
        saved.append(run.course.taken)
        if len(saved) == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "_save", save_and_stop), patch.setattr("mlp_torch.lightning.run.SAVE_SECONDS", 0)
        patch.setattr("mlp_torch.lightning.blocks.BLOCK_SECONDS", 0)
        assert "of epoch 1, and saved" in cli(f"{line} --out cut", 143).err
    assert 0 < saved[0] < saved[1] < 180 and set(files("cut")) == {"last.ckpt", "config.yaml"}
    cli(f"{line} --out cut --resume")
    assert files("cut")["model.ckpt"] == files("whole")["model.ckpt"]
    assert files("cut")["metrics.csv"] == files("whole")["metrics.csv"]


@pytest.mark.parametrize("name", ["metrics.csv", "results.png"])
def test_a_report_that_another_program_has_locked_does_not_end_the_run(cli, monkeypatch, name):
    cli(f"{TRAIN} --out whole")
    replace = os.replace

    def as_on_windows(source, target):
        if Path(target).name == name:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", as_on_windows), patch.setattr("mlp_torch.lightning.run.SAVE_SECONDS", 0)
        assert cli(f"{TRAIN} --out run").err.count(f"{name} is not up to date") == 1
    assert files("run")["model.ckpt"] == files("whole")["model.ckpt"]
    cli(f"{TRAIN} --out run --resume")
    assert files("run")[name] == files("whole")[name]


def test_a_failed_write_leaves_the_previous_file_whole(cli, monkeypatch):
    cli(f"{TRAIN} --out run")
    before = files("run")

    def full_disk(content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match="No space left"):
        checkpoint.write({}, "run/model.ckpt")
    assert files("run") == before
