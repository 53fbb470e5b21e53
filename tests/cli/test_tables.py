import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from mlp_torch import fit_table, load, memory
from mlp_torch.data.tables import delimited
from mlp_torch.lightning.training import Training
from mlp_torch.recipe import Recipe

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore::UserWarning")]
QUICK = {"hidden": [32], "epochs": 30, "batch_size": 64}
TRAIN = "train t.csv --hidden 32 --epochs 30 --batch-size 64 --out run"


def customers(rows=600, seed=0):
    """`risk` is the true chance of churn."""
    random = np.random.default_rng(seed)
    spend, plan = random.lognormal(5, 1, rows), random.choice(["basic", "plus", "pro"], rows)
    risk = 1 / (1 + np.exp(-(2.5 * (np.log(spend) - 5) + 2 * (plan == "pro") - 2)))
    frame = pd.DataFrame({"id": [f"C{seed}-{n}" for n in range(rows)], "spend": spend.round(2), "plan": plan})
    return frame.assign(Churn=np.where(random.random(rows) < risk, "Yes", "No")), risk


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_train_evaluate_and_predict_on_a_messy_new_file(cli, monkeypatch):
    customers()[0].to_csv("t.csv", index=False)
    plan = cli(f"{TRAIN} --target churn").err
    assert all(
        words in plan for words in ("600 rows", "id     left out: identifier", "category, 3 levels", "2 classes")
    )
    scores = json.loads(cli("evaluate run/model.ckpt t.csv --json").out)
    assert scores["auc"] > 0.85
    assert 0.7 < scores["balanced_accuracy"] < scores["accuracy"]
    Path("new.csv").write_text(
        "Export\nPLAN ;extra;id;Spend\n" + "pro;;=cmd();900,5\n\nbroken;row\nnew plan;;007;\nbasic;x;-5;12\n" * 20
    )
    monkeypatch.setattr(delimited, "BLOCK", 300)  # several chunks
    printed = cli("predict run/model.ckpt new.csv --proba --keep ID")
    rows = table(printed.out)
    assert list(rows[0]) == ["id", "prediction", "probability_No", "probability_Yes"]
    assert [row["id"] for row in rows] == ["'=cmd()", "", "007", "-5"] * 20
    assert [row["prediction"] for row in rows] == ["Yes", "", rows[2]["prediction"], "No"] * 20
    assert "no prediction: lines 5, 10" in printed.err
    assert "20 of 'PLAN' are unseen in training, such as 'new plan' on line 6" in printed.err
    predictor = load("run/model.ckpt")
    assert predictor.predict("new.csv")[:2].tolist() == ["Yes", None]
    expected = predictor.predict_proba(pd.DataFrame({"plan": ["pro"], "spend": [900.5]}))
    assert float(rows[0]["probability_Yes"]) == pytest.approx(expected[0, 1], abs=1e-6)
    assert "OK" in cli("check run/model.ckpt t.csv").out
    cli("plot confusion run/model.ckpt t.csv")
    Path("new.csv").write_text("plan,spent\npro,1\n")
    assert (
        "lacks the column 'spend' that training had; did you mean 'spent'?"
        in cli("predict run/model.ckpt new.csv", 1).err
    )
    assert "would replace" in cli("predict run/model.ckpt t.csv --out t.csv", 1).err


def test_fit_table_is_the_command_and_saves_what_load_reads(cli):
    frame = customers()[0]
    frame.to_csv("t.csv", index=False)
    before = frame.copy()
    fitted = fit_table(frame, target="Churn", out="saved.ckpt", **QUICK)
    cli(f"{TRAIN} --target Churn")
    for path in ("saved.ckpt", "run/model.ckpt"):
        assert np.array_equal(load(path).predict_proba(frame), fitted.predict_proba("t.csv"))
    assert fitted.evaluate(frame.drop(columns="Churn"), frame["Churn"]) == fitted.evaluate(frame)
    assert (fitted.readings["spend"], fitted.scores["validation"]["rows"]) == ("number", 75)
    assert frame.equals(before)
    assert len(fitted.predict(frame[:0])) == 0
    with pytest.raises(ValueError, match="new file"):
        fit_table(frame, "Churn", out="saved.ckpt")
    with pytest.raises(ValueError, match="did you mean 'members'"):
        fit_table(frame, "Churn", member=2)


def test_a_frames_categorical_columns_are_categories_even_if_they_are_numbers():
    frame = pd.DataFrame({"zone": [10, 20, 35] * 20, "grade_id": [1, 2, 3] * 20}).astype("category")
    fitted = fit_table(frame, "grade_id", **QUICK)
    assert (fitted.readings["zone"], fitted.classes) == ("category, 3 levels", [1, 2, 3])


def test_regression_in_its_own_units_with_flags_that_look_like_numbers(cli):
    frame = customers()[0]
    price = 1e4 + 50 * np.log(frame.spend) + 100 * (frame.plan == "pro")
    frame.assign(Churn=price.where(frame.index % 20 > 0, -200)).to_csv("t.csv", index=False, header=False)
    assert "--na -200" in cli(f"{TRAIN} --no-header --target 4", 1).err
    cli(f"{TRAIN} --no-header --target 4 --na -200 --drop 1")
    cli("train --config run/config.yaml --out run --resume")
    scores = json.loads(cli("evaluate run/model.ckpt t.csv --no-header --json").out)
    errors = (np.array([float(row["prediction"]) for row in table(cli("predict run/model.ckpt t.csv").out)]) - price)[
        frame.index % 20 > 0
    ]
    assert (scores["rows"], scores["mae"]) == (570, pytest.approx(errors.abs().mean()))
    assert scores["r2"] > 0.98


def test_an_ensemble_is_scored_whole_only_on_unseen_rows(cli):
    customers()[0].to_csv("t.csv", index=False), customers(100, 1)[0].to_csv("test.csv", index=False)
    summary = cli(f"{TRAIN} --target Churn --members 4").out
    assert "one member's accuracy" in summary
    assert "on 300 rows" in summary
    assert "ensemble    not scored" in summary
    summary = cli(f"{TRAIN}2 --target Churn --members 4 --test test.csv").out
    assert cli("evaluate run2/model.ckpt test.csv").out.splitlines()[0] in summary


def test_out_of_fold_scores_show_no_skill_on_noise():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 10))).assign(y=np.arange(400) % 2)
    fitted = fit_table(pd.concat([frame, frame]), "y", members=8, hidden=[64], epochs=40)
    assert fitted.scores["one member, out of fold"]["accuracy"] < 0.62


def test_probabilities_are_calibrated_and_class_weights_shift_them():
    frame, (test, risk) = customers(4000)[0], customers(2000, 1)

    def chances(**options):
        return fit_table(frame, "Churn", hidden=[32], epochs=15, **options).predict_proba(test)[:, 1]

    def log_loss(p):
        return -np.mean(risk * np.log(p) + (1 - risk) * np.log(1 - p))

    calibrated = chances()
    assert log_loss(calibrated) < 1.05 * log_loss(risk)  # the true chances are the best there can be
    assert chances(class_weight="balanced").mean() > calibrated.mean() + 0.04


def prepared(frame, **options):
    return Training(Recipe(target="Churn", **options), frame)


def test_the_encoding_knows_nothing_of_the_validation_rows():
    frame = customers()[0]
    frame["spend"] += frame.index * 1e-6  # no duplicates, so that the split depends on the labels alone
    first = prepared(frame)
    held = first.split.validation[0].numpy()
    frame.loc[held, "plan"], frame.loc[held, "spend"] = "held out", 1e6 + held
    second = prepared(frame)
    torch.testing.assert_close(second.scaler.describe(), first.scaler.describe(), rtol=0, atol=0)
    assert second.table.schema.columns[1].levels == ["basic", "plus", "pro"]


def test_splits_by_date_by_group_and_with_a_class_of_one():
    frame = customers()[0].assign(day=pd.date_range("2020-01-01", periods=60).repeat(10), shop=np.arange(600) ** 2 % 41)
    frame.loc[0, "Churn"] = "Once"
    assert prepared(frame, split_by="day", members=2).split.validation[0].tolist() == list(range(520, 600))
    split = prepared(frame, split_by="shop", drop="shop", members=8).split
    for kept, held in zip(split.training, split.validation, strict=True):
        assert len(held)
        assert not set(frame.shop[kept.numpy()]) & set(frame.shop[held.numpy()])
    folds = torch.cat(prepared(frame, split_by="rows", members=7).split.validation).tolist()
    assert len(folds) == len(set(folds) - {0}) == 7 * 75


def test_a_table_too_large_to_encode_whole_is_encoded_a_batch_at_a_time(cli, monkeypatch):
    customers()[0].to_csv("t.csv", index=False)
    assert "name the column to predict with --target" in cli(TRAIN, 1).err
    assert not Path("run").exists()
    monkeypatch.setattr(memory, "memory_size", lambda device: 60_000)
    assert "a batch at a time" in cli("train t.csv --target Churn --hidden 8 --batch-size 64 --epochs 30").out
