"""A later table means what the training table meant, or its difference is named."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from mlp_torch import fit_table
from mlp_torch.data.tables import delimited

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("error", "ignore:.*determines")]
CHANCE = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "share": CHANCE.integers(0, 90, 400) / 100,
        "member": CHANCE.integers(0, 2, 400),
        "dose": CHANCE.choice([0.1, 0.3, 0.7], 400),
        "plan": [*"vwxyz", *CHANCE.choice(["basic", "pro"], 395)],
        "year": CHANCE.integers(2010, 2015, 400),
        "shop_id": CHANCE.integers(0, 9, 400),
        "note": np.where(CHANCE.random(400) < 0.5, CHANCE.normal(size=400), np.nan),
        "y": CHANCE.normal(size=400),
    }
)


def trained(source=FRAME, **options):
    return fit_table(source, "y", hidden=[8], epochs=1, categories=["dose"], **options)


@pytest.fixture(scope="module")
def model():
    return trained()


def with_percent_cells(frame, name="percent.xlsx"):
    frame.to_excel(name, index=False)
    book = openpyxl.load_workbook(name)
    for cell in book.active["A"]:
        cell.number_format = "0%"
    book.save(name)
    return name


@pytest.mark.parametrize("training", range(4))
def test_percentages_mean_the_same_in_every_form(training):
    points = (100 * FRAME.share).round()
    forms = [with_percent_cells(FRAME), FRAME.assign(share=points.astype(str) + "%"), FRAME, FRAME.assign(share=points)]
    model = trained(forms[training])
    expected = model.predict(forms[training])
    for form in forms if training < 2 else forms[:2]:
        np.testing.assert_allclose(model.predict(form), expected, atol=1e-6)
    for row in (FRAME.share == 0.01).to_numpy().argmax(), FRAME.share.argmax():
        one = forms[2 if training < 2 else 1][row : row + 1]
        np.testing.assert_allclose(model.predict(one), expected[row : row + 1], atol=1e-6)


@pytest.mark.parametrize(
    "types", [{"member": bool}, {"member": "boolean"}, {"dose": "float32"}, {"dose": str}], ids=str
)
def test_other_types_of_the_same_values(model, types):
    FRAME.astype(types).to_csv("t.csv", index=False)
    for source in (FRAME.astype(types), "t.csv"):
        np.testing.assert_array_equal(model.predict(source), model.predict(FRAME))
    if types != {"dose": str}:
        other = trained(FRAME.astype(types))
        np.testing.assert_array_equal(other.predict(FRAME), other.predict(FRAME.astype(types)))


def test_the_trained_sheet_is_read_again():
    with pd.ExcelWriter("book.xlsx") as book:
        (
            FRAME[5:105].to_excel(book, sheet_name="Spring", index=False),
            FRAME[100:].to_excel(book, sheet_name="Fall", index=False),
        )
    model = trained("book.xlsx", sheet="Fall")
    assert (len(model.predict("book.xlsx")), len(model.predict("book.xlsx", sheet="Spring"))) == (300, 100)
    FRAME[5:12].to_excel("other.xlsx", index=False)
    assert len(model.predict("other.xlsx")) == 7


@pytest.mark.parametrize("change", [{"plan": FRAME.plan + " plan"}, {"share": np.nan}, {"share": "high"}, {"dose": 5}])
def test_a_column_that_is_wholly_lost_is_refused(model, change):
    for method in (model.predict, model.predict_proba, model.evaluate):
        with pytest.raises(ValueError, match=f"column '{next(iter(change))}' is missing.* in all 50 rows"):
            method(FRAME.assign(**change)[:50])
    with pytest.warns(UserWarning, match=next(iter(change))):
        assert len(model.predict(FRAME.assign(**change)[:49])) == 49


def test_nothing_is_written_before_a_refusal_and_a_late_value_averts_it(model, cli, monkeypatch):
    model.save("model.ckpt"), monkeypatch.setattr(delimited, "BLOCK", 5000)
    FRAME.assign(share=np.nan).to_csv("t.csv", index=False)
    assert not cli("predict model.ckpt t.csv", 1).out
    Path("t.csv").write_text(Path("t.csv").read_text() + FRAME[:1].to_csv(index=False, header=False))
    assert len(cli("predict model.ckpt t.csv").out.splitlines()) == 402


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        ({"share": FRAME.share.where(FRAME.member > 0)}, r"'share' is missing in \d+% of the rows, against 0%"),
        ({"plan": FRAME.plan.where(FRAME.member > 0, "new")}, "of 'plan' are unseen in training"),
        ({"share": FRAME.share + 0.6}, "of 'share' lies outside the range"),
        ({"shop_id": 77}, "of 'shop_id' are unseen"),
        ({"note": np.nan}, "'note' is missing in 100%"),
    ],
)
def test_a_large_change_gets_a_notice(model, change, notice):
    with pytest.warns(UserWarning, match=notice):
        model.predict(FRAME.assign(**change))


def test_like_rows_and_later_years_get_none(model):
    assert all(len(model.predict(FRAME[start:stop].assign(year=2030))) for start, stop in ((0, 400), (9, 10), (5, 60)))
