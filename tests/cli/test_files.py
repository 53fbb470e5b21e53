"""No command replaces a file that it did not write, and a resumed run is the run that was stopped."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mlp_torch import load
from mlp_torch.engine.loop import Loop

XOR = Path(__file__).parents[2] / "checkpoints/xor.ckpt"
TRAIN = "train xor --hidden 4 --epochs 2 --out run"
WRITERS = {
    "a.csv": "predict m.ckpt xor --proba",
    "a.pt": "export m.ckpt",
    "a.pt.json": "export m.ckpt",
    "a.svg": "graph",
    "a.html": "graph",
    "b.svg": "plot losses",
    "b.png": "plot losses",
    "b.pdf": "plot losses",
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_command_replaces_its_own_file_and_another_only_by_force(name, cli):
    shutil.copy(XOR, "m.ckpt")
    line = f"{WRITERS[name]} --out {name.removesuffix('.json')}"
    cli(line), cli(line)
    Path(name).write_text("id,prediction\n1,mine\n"), Path(name).chmod(0o640)
    assert "--force" in cli(line, 1).err and "mine" in Path(name).read_text()
    cli(f"{line} --force")
    assert b"mine\n" not in Path(name).read_bytes() and Path(name).stat().st_mode & 0o777 == 0o640
    Path(name).chmod(0o444)
    assert "write-protected" in cli(f"{line} --force", 1).err


def test_an_input_is_not_replaced_even_by_force(cli):
    shutil.copy(XOR, "m.ckpt"), os.link("m.ckpt", "link")
    assert "own input" in cli("predict m.ckpt xor --out link --force", 1).err
    Path("run").mkdir(), pd.DataFrame({"a": range(9), "y": range(9)}).to_csv("run/metrics.csv")
    assert "own input" in cli("train run/metrics.csv --target y --out run --resume --force", 1).err


@pytest.mark.parametrize("name", ["config.yaml", "metrics.csv", "results.png", "model.ckpt"])
@pytest.mark.parametrize("started", [False, True])
def test_resume_does_not_replace_another_programs_file(name, started, cli):
    cli(TRAIN) if started else Path("run").mkdir()
    Path("run", name).write_text("seed: 0\n")
    if started and name == "results.png":  # which a finished run does not write again
        cli(f"{TRAIN} --resume")
    else:
        assert "--force" in cli(f"{TRAIN} --resume", 1).err
    assert Path("run", name).read_text() == "seed: 0\n"
    cli(f"{TRAIN} --force" if started and name == "results.png" else f"{TRAIN} --resume --force")
    assert Path("run", name).read_bytes() != b"seed: 0\n" and load("run/model.ckpt")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.assign(g=np.arange(200) % 20), "another split"),
        (lambda t: t.rename(columns={"a": "A2"}), "other columns"),
        (lambda t: t.replace({"kind": {"q": "r"}}), "other columns"),
    ],
)
def test_resume_refuses_another_split_or_schema(change, words, cli, monkeypatch):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "y"])
    (frame := frame.assign(g=np.arange(200) // 10, kind=["p", "q"] * 100)).to_csv("t.csv", index=False)
    line, run = (
        "train t.csv --target y --split-by g --drop g --hidden 4 --epochs 4 --members 2 --out run --resume",
        Loop.run,
    )
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "run", lambda loop, epochs: (signal.raise_signal(signal.SIGTERM), run(loop, 2))[1])
        cli(line, 143)
    change(frame).to_csv("t.csv", index=False)
    assert words in cli(line, 1).err
    frame.to_csv("t.csv", index=False), cli(line)


def test_a_closed_progress_pipe_does_not_end_the_run(folder):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "mlp_torch", *TRAIN.split()], stderr=writer, stdout=subprocess.PIPE)
    os.close(writer)
    assert done.returncode == 0 and b"accuracy" in done.stdout and load("run/model.ckpt")
