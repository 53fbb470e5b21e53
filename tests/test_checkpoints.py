"""Checkpoints that are kept: the trained ones that ship, one of each kind in format 1, and what format 2 added.

The files in format1 and format2 are never written again. Every later version must give the same answers from them.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from mlp_torch import load
from mlp_torch.lightning import MLPModule
from tests.helpers import flat

SHIPPED, FROZEN = Path(__file__).parents[1] / "checkpoints", Path(__file__).with_name("format1")
EXPECTED = {
    f"{folder}/{name}": answers
    for folder in ("format1", "format2")
    for name, answers in json.loads((FROZEN.with_name(folder) / "expected.json").read_text()).items()
}


def test_the_shipped_models_are_small_and_score_as_their_readme_says(cli):
    stated = dict(
        re.findall(r"^\| `(\S+)\.ckpt` \|.*?\| ([\d.]+)% of", (SHIPPED / "README.md").read_text("utf-8"), re.M)
    )
    files = {path.stem: path for path in SHIPPED.glob("*.ckpt")}
    assert files.keys() == stated.keys() == {"xor", "digits", "fashion-mnist", "shapes"}
    assert sum(path.stat().st_size for path in files.values()) < 5e6
    for name in ("xor", "digits", "shapes"):
        scores = json.loads(cli(["evaluate", str(files[name]), name, "--json"]).out)
        assert f"{100 * scores['accuracy']:.1f}" == stated[name]
    fashion, trousers = load(files["fashion-mnist"]), np.zeros((1, 28, 28), np.uint8)  # whose data is not at hand
    trousers[0, :, 9:19], trousers[0, 9:, 13:15] = 200, 0
    assert fashion.targets.names[fashion.predict(trousers)[0]] == "Trouser"


@pytest.mark.parametrize("name", EXPECTED)
def test_a_frozen_checkpoint_gives_the_answers_it_gave(name):
    path = FROZEN.parent / f"{name}.ckpt"
    predictor, expected = load(path), dict(EXPECTED[name])
    x = path.with_name(data := expected.pop("data"))
    x = x if data in ("table.csv", "clouds.npz") else np.load(x)["x"]
    for method, answers in expected.items():
        found = getattr(predictor, method)(x)[:4]
        assert found.tolist() == (pytest.approx(np.array(answers), abs=1e-5) if found.dtype.kind == "f" else answers)


def test_format_1_goes_on_reading_percentages_periods_and_ply_files_as_it_did(folder):
    expected = json.loads((FROZEN / "readings.json").read_text())
    frame = pd.DataFrame({"share": [0.2, 20, 70], "month": pd.period_range("2020-01", periods=3, freq="M")})
    for share in (frame.share, ["0.2%", "20%", "70%"]):
        found = load(FROZEN / "percent.ckpt").predict(frame.assign(share=share))
        assert found.tolist() == pytest.approx(expected["percent"], abs=1e-5)
    found = load(FROZEN / "colours.ckpt").predict_proba(FROZEN / "scan.ply")
    assert found[0].tolist() == pytest.approx(expected["colours"], abs=1e-5)


def test_a_frozen_run_resumes(cli, folder):
    line = "train classes.npz --hidden 4 --epochs 10 --dropout 0 --lr 0.03 --device cpu"
    (folder / "cut").mkdir(), shutil.copy(FROZEN / "last.ckpt", "cut"), shutil.copy(FROZEN / "classes.npz", ".")
    cli(f"{line} --out cut --resume"), cli(f"{line} --out whole")
    torch.testing.assert_close(flat(load("cut/model.ckpt")), flat(load("whole/model.ckpt")))


def test_a_frozen_trainer_checkpoint_opens():
    module = MLPModule.load_from_checkpoint(FROZEN / "trainer.ckpt", map_location="cpu")
    torch.testing.assert_close(module(torch.ones(1, 3)), torch.tensor([[0.199561, -0.110289]]))
