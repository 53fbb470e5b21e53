"""What a training table's split, target and last rows are taken to be."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mlp_torch import fit_table, load
from mlp_torch.lightning import training as module
from mlp_torch.lightning.training import Training
from mlp_torch.recipe import Recipe

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore::UserWarning")]
QUICK = {"hidden": [16], "epochs": 20, "batch_size": 64, "lr": 0.02}
PLACE = np.random.default_rng(0).permutation(480) // 2  # 240 moments or groups
BASE = pd.DataFrame(np.random.default_rng(1).normal(size=(480, 2)), columns=["a", "y"])
DAYS = pd.Timestamp("2019-03-01") + pd.to_timedelta(PLACE, "D")


def prepared(frame, **options):
    return Training(Recipe(target="y", hidden=[2], **options), frame)


@pytest.mark.parametrize(
    ("when", "options"),
    [
        (DAYS, {}),
        (DAYS.strftime("%d.%m.%Y"), {"drop": "when"}),
        (pd.period_range("2001-01", periods=240, freq="M")[PLACE], {}),
        (1800 + PLACE, {"split_by": "when"}),
        (DAYS.strftime("%Y%m%d").astype(int), {"dates": "when"}),
        (DAYS.strftime("%Y%m%d"), {"split_by": "when"}),
        (1.6e9 + 60 * PLACE, {"split_by": "when"}),
        (1_600_000_000_000 + 60_000 * PLACE, {"dates": "when"}),
    ],
)
def test_times_are_validated_on_the_latest_rows(when, options):
    training = prepared(BASE.assign(when=when, patient_id=PLACE), **options)
    assert sorted(set(PLACE[training.split.validation[0]])) == list(range(210, 240))
    assert "latest rows by 'when'" in training.split_text()


def test_of_several_dates_the_latest_complete_one_decides():
    frame = BASE.assign(
        born=DAYS[::-1] - pd.Timedelta(days=9000), seen=DAYS, left=(DAYS + pd.Timedelta(days=99)).where(PLACE % 3 > 0)
    )
    assert prepared(frame).table.split.name == "seen"
    assert prepared(frame, split_by="rows").split_text() == "shuffled rows"


def test_an_ensembles_score_comes_from_the_member_that_saw_only_the_past():
    frame = BASE.assign(when=DAYS, y=BASE.y + 20 * (PLACE >= 210))
    model = fit_table(frame, "y", members=3, **QUICK)
    assert model.scores["validation"]["rows"] == 60 and model.scores["validation"]["rmse"] > 18
    assert model.predict(frame[PLACE >= 210]).mean() > 8  # the other two have trained on those rows


@pytest.mark.parametrize("ids", [PLACE + 5000, [f"P-{n}" for n in PLACE], pd.Categorical(PLACE)], ids=type)
def test_a_repeated_identifier_is_held_out_by_groups_and_is_no_feature(ids):
    training = prepared(BASE.assign(patient_id=ids), members=2)
    for kept, held in zip(training.split.training, training.split.validation, strict=True):
        assert len(held) == 60 and not set(PLACE[kept]) & set(PLACE[held])
    assert [column.name for column in training.table.schema.columns] == ["a"]
    assert "whole groups of 'patient_id'" in training.split_text()


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"zip": [f"z{n % 120}" for n in PLACE]}, {}),
        ({"shop_id": PLACE % 99}, {}),
        ({"user_id": PLACE}, {"split_by": "rows"}),
    ],
)
def test_other_columns_with_many_levels_are_categories(columns, options):
    training = prepared(BASE.assign(**columns), **options)
    assert (training.split.by, training.table.schema.columns[1].kind) == ("rows", "category")


@pytest.mark.parametrize(
    "labels", [["01", "02"], ["0", "1", "2"], ["2.5", "2.50", "3"], ["False", "True"], [" a", "b "]]
)
@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_a_frames_text_labels_come_back_as_given(labels, dtype):
    frame = pd.DataFrame({"a": np.arange(120) % len(labels) + 0.0, "y": pd.Series((labels * 60)[:120], dtype=dtype)})
    model = fit_table(frame, "y", **QUICK)
    assert model.predict(frame).tolist() == frame.y.tolist() and model.evaluate(frame)["accuracy"] == 1


def test_a_long_label_is_held_once():
    frame = BASE.assign(y=["w" * 10_000, *["a", "b"] * 240][:480])
    assert prepared(frame).y.nbytes == 8 * 480
    model = fit_table(frame, "y", out="model.ckpt", **QUICK)
    assert load("model.ckpt").predict(frame).nbytes == 8 * 480 and model.evaluate(frame)["rows"] == 480


@pytest.mark.parametrize("limits", [[">120"], ["<0.5", "≥ 99", "200+", "over 300"]])
def test_a_censored_target_must_be_settled(limits):
    frame = BASE.assign(y=BASE.y.round(3).astype(str).where(PLACE >= 40, (limits * 480)[:480]))
    with pytest.raises(ValueError, match=f"limit in place of a number in 80 rows, such as '({'|'.join(limits)})"):
        prepared(frame)
    assert len(prepared(frame, na=limits).y) == 400
    assert prepared(frame, not_na=limits).y.max() == (120 if len(limits) == 1 else 300)
    with pytest.raises(ValueError, match="limit in place of a number"):
        fit_table(BASE, "y", **QUICK).evaluate(frame)


@pytest.mark.parametrize(
    ("closing", "kept"),
    [
        ("Total,{n},{y}", 60),
        (",{n},{y}", 60),
        ("Итого,,{y}", 60),
        ('Grand total,{n},"${y:,}.00"\nAverage,,{mean}', 60),
        ("Total,7,301", 61),  # a company
        ("east,900,5000", 61),
    ],
)
def test_a_closing_row_of_totals_is_left_out(closing, kept):
    frame = pd.DataFrame({"firm": ["north", "south", "east"] * 20, "n": PLACE[:60], "y": 3 * PLACE[60:120] + 7})
    Path("t.csv").write_text(
        frame.to_csv(index=False) + closing.format(n=frame.n.sum(), y=frame.y.sum(), mean=frame.y.mean().round(1)),
        "utf-8",
    )
    with pytest.warns(UserWarning, match="totals") if kept == 60 else np.errstate():
        training = prepared("t.csv")
    assert len(training.y) == training.predictor().evaluate("t.csv")["rows"] == kept


def test_a_counter_that_determines_the_target_is_pointed_out():
    with pytest.warns(UserWarning, match="'n' is left out because it numbers the rows.*--numbers n"):
        prepared(BASE.assign(n=np.arange(480) + 7001, y=np.arange(480) >= 240))


@pytest.mark.parametrize(("every", "smoothing"), [(2, 0.1), (3, 0.1), (10, 0.0), (50, 0.0)])
def test_labels_are_not_smoothed_where_a_class_is_rare(every, smoothing):
    assert prepared(BASE.assign(y=PLACE % every == 0)).course.job.loss.label_smoothing == smoothing


def test_each_best_epoch_is_calibrated_once(monkeypatch):
    training, calls = prepared(BASE.assign(y=BASE.a > 0), members=2), []
    monkeypatch.setattr(module, "calibrate", lambda *given, real=module.calibrate: calls.append(1) or real(*given))
    training.course.run(1)
    first, again = (training.predictor().predict_proba(BASE) for _ in range(2))
    training.scores(), training.illustration()
    assert len(calls) == 2 and (first == again).all()
    training.course.run(9), training.predictor()
    assert len(calls) == 4
