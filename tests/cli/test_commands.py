import csv
import io
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mlp_torch import load
from mlp_torch.activations import ACTIVATIONS
from mlp_torch.cli import main
from mlp_torch.data.split import hold_out
from mlp_torch.losses import TRAINABLE
from mlp_torch.recipe import ACTIVATION_NAMES, LOSS_NAMES

X = np.random.default_rng(0).normal(size=(300, 3)) * [1, 100, 0.01] + [0, 5000, 0]
A, B = X[:, 0], (X[:, 1] - 5000) / 100
THREE = np.digitize(A, [-0.5, 0.5])
QUICK = "--hidden 32 --epochs 60 --lr 0.02 --dropout 0 --out run"


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def trained(cli, y, options=""):
    """The scores and predictions of a model trained on X and y."""
    np.savez("data.npz", x=X, y=y)
    np.save("new.npy", X)
    cli(f"train data.npz {QUICK} {options}")
    scores = json.loads(cli("evaluate run/model.ckpt data.npz --json").out)
    return scores, table(cli("predict run/model.ckpt new.npy").out)


def test_the_default_run_from_training_to_prediction(cli, folder):
    summary = cli("train").out
    assert {file.name for file in (folder / "checkpoints/digits-1").iterdir()} == {
        "model.ckpt",
        "last.ckpt",
        "config.yaml",
        "metrics.csv",
        "results.png",
    }
    scores = json.loads(cli("evaluate checkpoints/digits-1/model.ckpt digits --json").out)
    assert scores["rows"] == 355
    assert scores["accuracy"] >= 0.97
    assert f"accuracy {scores['accuracy']:.2%} on 355 rows (always the most frequent class: 10.14%)" in summary
    cli(shlex.split(summary.splitlines()[-1])[2:])  # the suggested next command
    assert len(table((folder / "predictions.csv").read_text())) == 355


@pytest.mark.parametrize(("data", "low", "high"), [("xor", 0.99, 1), ("xor --hidden", 0, 0.8), ("spirals", 0.97, 1)])
def test_default_settings_on_the_toy_sets(cli, data, low, high):
    cli(f"train {data} --out run")
    assert low <= json.loads(cli(f"evaluate run/model.ckpt {data.split()[0]} --json").out)["accuracy"] <= high


@pytest.mark.parametrize("loss", [name for name, kind in TRAINABLE.items() if kind.classifies])
@pytest.mark.parametrize(
    "y", [np.where(A > 0, 7, -3), np.array(["low", "mid, ish", "高"])[A.argsort().argsort() // 100]]
)
def test_every_classifying_loss_gives_back_the_original_labels(cli, loss, y):
    scores, rows = trained(cli, y, f"--loss {loss}")
    assert scores["accuracy"] == np.mean([row["prediction"] for row in rows] == y.astype(str)) > 0.9
    predictor = load("run/model.ckpt")
    if TRAINABLE[loss].link:
        p = predictor.predict_proba(X)
        assert np.allclose(p.sum(1), 1)
        assert np.array_equal(np.array(predictor.classes)[p.argmax(1)], predictor.predict(X))
    else:
        with pytest.raises(ValueError, match="has probabilities"):
            predictor.predict_proba(X)


@pytest.mark.parametrize("y", [1e6 + 50 * (A + B), np.stack([1e6 + 50 * A, 1e-3 * B], 1)], ids=["one", "several"])
def test_regression_is_in_the_targets_units(cli, y):
    scores, rows = trained(cli, y)
    error = np.array([[float(cell) for cell in row.values()] for row in rows]) - y.reshape(300, -1)
    assert list(rows[0]) == (["prediction"] if y.ndim == 1 else ["prediction_1", "prediction_2"])
    assert scores["rmse"] == pytest.approx(np.sqrt((error**2).mean()))
    assert (error.std(0) < 0.1 * y.std(0)).all()
    assert np.allclose(load("run/model.ckpt")(torch.tensor(X)).detach().reshape(y.shape), error.reshape(y.shape) + y)


def test_several_classification_targets_with_an_ensemble(cli):
    y = np.stack([THREE, B > 0], 1)
    scores, rows = trained(cli, y, "--members 2")
    assert (
        scores["accuracy_by_target"] == (np.array([list(map(int, row.values())) for row in rows]) == y).mean(0).tolist()
    )
    assert min(scores["accuracy_by_target"]) > 0.9
    assert [p.shape for p in load("run/model.ckpt").predict_proba(X)] == [(300, 3), (300, 2)]


def test_one_hot_targets_are_classes(cli):
    scores, rows = trained(cli, np.eye(3)[THREE])
    assert scores["accuracy"] == np.mean([int(row["prediction"]) for row in rows] == THREE) > 0.9


def test_scaling_is_fitted_on_the_training_rows_only(cli):
    trained(cli, A)
    rows, content = hold_out(300, 0.1, 0).trained, torch.load("run/model.ckpt", weights_only=True)
    assert np.allclose(content["features"]["mean"], X[rows].mean(0), rtol=1e-12)
    assert np.allclose(content["targets"]["scale"], A[rows].std(), rtol=1e-12)


def test_a_label_that_looks_like_a_formula_stays_text(cli):
    _, rows = trained(cli, np.where(A > 0, "=1+1", "@cmd"))
    assert {row["prediction"] for row in rows} == {"'=1+1", "'@cmd"}


def test_a_runs_config_repeats_it(cli):
    cli("train xor --epochs 3 --hidden 5 4 --seed 3 --lr 1e-5 --out one")
    cli("train --config one/config.yaml --out two")
    assert Path("one/metrics.csv").read_text() == Path("two/metrics.csv").read_text()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train --activation rleu", 1, "did you mean 'relu'"),
        ("train --loss zero-one", 1, "0-1 loss cannot be trained on"),
        ("train --loss mse --task classification", 1, "mse loss is for regression"),
        ("train --epochs many", 2, "epochs"),
        ("train --hidden 0", 1, "hidden width"),
        ("train --hidden 1000000 1000000", 1, "out of memory"),
        ("train --colour red", 2, "--colour"),
        ("train --config gone.yaml", 2, "gone.yaml"),
        ("train --device cuda:99", 1, "cuda:99"),
        ("train --resume", 1, "needs --out"),
        ("train --test xor", 1, "the test data does not match"),
        ("train constant.npz", 1, "nothing to learn"),
        ("train data.npz --test unseen.npz", 1, "label 3, which is not one of the model's (0, 1, 2)"),
        ("train data.npz --out data.npz", 1, "is a file"),
        ("evaluate gone.ckpt digits", 1, "no checkpoint"),
        ("predict data.npz digits", 1, "is damaged, or is not a checkpoint"),
    ],
)
def test_bad_input_gets_one_clear_error_and_leaves_no_folder(cli, folder, line, status, message):
    for name, y in (("data", THREE), ("constant", 0 * THREE), ("unseen", THREE + 1)):
        np.savez(f"{name}.npz", x=X, y=y)
    printed = cli(line, status)
    assert printed.err.startswith("error: ")
    assert message in printed.err
    assert not printed.out
    assert not (folder / "checkpoints").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu(cli):
    assert "use device cpu or auto" in cli("train --device cuda", 1).err


def test_the_options_name_what_the_library_has():
    assert (tuple(ACTIVATIONS), tuple(TRAINABLE)) == (ACTIVATION_NAMES, LOSS_NAMES)


def test_the_script_shows_help_without_importing_torch():
    script = Path(__file__).parents[2] / "scripts/train.py"
    done = subprocess.run([sys.executable, "-X", "importtime", script, "--help"], capture_output=True, text=True)
    assert "--batch-size" in done.stdout
    assert " torch\n" not in done.stderr


def test_results_are_utf8_where_windows_would_choose_a_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert main(["check"]) == 0
    assert "∂ weight" in printed.getvalue().decode()
