"""Runs in processes of their own, which are killed without warning."""

import multiprocessing
import os
import random
import time
from pathlib import Path

import pytest

from mlp_torch import load
from mlp_torch.cli import main
from mlp_torch.lightning import blocks, run

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")

TRAIN = "train spirals --hidden 16 --batch-size 8 --members 2 --device cpu --resume --out"


def train(line):
    """It saves after every chunk of steps, so that many kills come in the middle of a write."""
    run.SAVE_SECONDS = blocks.BLOCK_SECONDS = 0
    main(line.split())


def started(line, folder):
    """The process, once it has the folder. It is forked from one that has imported everything already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mlp_torch.cli.train", __name__])
    config = Path(folder, "config.yaml")
    before = config.exists() and config.stat().st_mtime_ns
    (process := context.Process(target=train, args=(f"{line} {folder}",), daemon=True)).start()
    while process.is_alive() and (config.exists() and config.stat().st_mtime_ns) == before:
        time.sleep(0.002)
    return process


def test_twenty_kills_lose_nothing(cli):
    line, chance, kills = TRAIN.replace("--out", "--epochs 12 --out"), random.Random(0), 0
    cli(f"{line} whole")
    for attempt in range(40):
        folder = Path(f"run{attempt}")
        while kills < 20:
            process = started(line, folder)
            process.join(chance.uniform(0, 0.25))
            process.kill(), process.join()
            assert all(load(path).classes == [0, 1] for path in folder.glob("*.ckpt"))
            if process.exitcode == 0:
                break
            kills += 1
        cli(f"{line} {folder}")
        for name in ("model.ckpt", "metrics.csv"):
            assert (folder / name).read_bytes() == Path("whole", name).read_bytes()
        assert not list(folder.glob(".*"))
        if kills == 20:
            return
    pytest.fail("the runs kept ending before they could be killed")


def test_two_runs_cannot_share_a_folder_and_the_lock_dies_with_its_process(cli):
    line = TRAIN.replace("--out", "--epochs 1000000 --out")
    process = started(line, "run")
    assert "another run is using 'run'" in cli(f"{line} run", 1).err
    process.kill(), process.join()
    assert "was started with epochs 1000000, not 40" in cli(f"{line} run --epochs 40", 1).err
