"""A table gives the same features however it was saved, or a message that names the cause."""

import datetime
import gzip
import random
import re
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from mlp_torch.data.tables import delimited
from mlp_torch.data.tables.learning import TrainingTable
from mlp_torch.recipe import Reading, Recipe

pytestmark = pytest.mark.usefixtures("folder")

HEADER = ["size", "café", "day", "paid", "Label"]
ROWS = [
    [
        1234.5 + 7.25 * n * n,
        ["crème", "thé, vert", "noir"][n % 3],
        datetime.datetime(2020, 1 + n % 5, 1 + 2 * n),
        n % 2 == 0,
        "ab"[n // 6],
    ]
    for n in range(12)
]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
LINES = CLEAN.splitlines(keepends=True)


def learn(content, name="t.csv", target="Label", task=None, **options):
    """The table, with the notices that reading it gave."""
    if isinstance(content, str | bytes):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        table = TrainingTable(
            content if isinstance(content, pd.DataFrame) else name, Recipe(target=target, **options), task
        )
    table.notices = "\n".join(str(warning.message) for warning in caught)
    return table


def assert_same(found, expected):
    torch.testing.assert_close(found.x, expected.x, rtol=0, atol=0, equal_nan=True)
    assert found.y.tolist() == expected.y.tolist()


def workbook(name="t.xlsx"):
    book = openpyxl.Workbook()
    book.active.append(["Notes on Label"])
    sheet = book.create_sheet("Data")
    for row in (["Label"], [], HEADER, *ROWS[:5], [], *ROWS[5:], [None] * 9):
        sheet.append(row)
    book.save(name)


def spelled(number=str, date="%Y-%m-%d", **options):
    return FRAME.assign(size=FRAME["size"].map(number)).to_csv(index=False, date_format=date, **options)


SAVED = {
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "code page": CLEAN.encode("cp1252"),
    "unicode text": spelled(sep="\t").encode("utf-16"),
    "bars": spelled(sep="|"),
    "all quoted": spelled(quoting=1),
    "german": spelled(lambda v: f"{v:,} €".translate(str.maketrans(",.", ".,")), "%d.%m.%Y", sep=";"),
    "french": spelled(lambda v: f"{v:,}".replace(",", "\u202f").replace(".", ","), "%d/%m/%Y", sep=";"),
    "american": spelled(lambda v: f"${v:,} ", "%m/%d/%y"),
    "month names": spelled(date="%b %d, %Y"),
    "spreadsheet dates": spelled(lambda v: f"{v:.8E}", "%d-%b-%y"),
    "midnight": spelled(date="%m/%d/%Y %I:%M:%S %p"),
    "with a zone": spelled(date="%Y-%m-%dT%H:%M:%S.000+02:00"),
    "yes and no": CLEAN.replace("True", "YES").replace("False", "no"),
    "titles": "sep=,\nLabel\nLabel,,,,\nLabel, by size\n# a comment\n\n" + CLEAN,
    "gaps": "".join([*LINES[:4], "\n", ",,,,\n", "  \n", "# note\n", LINES[0], *LINES[4:], "\n\n"]),
    "padded": spelled(sep=";").replace(";", " ; "),
    "separator after rows": LINES[0] + "".join(line[:-1] + ",\n" for line in LINES[1:]),
    "separator after header": LINES[0][:-1] + ",\n" + "".join(LINES[1:]),
    "index": FRAME.to_csv(),
    "header in capitals": LINES[0].upper() + "".join(LINES[1:]).rstrip(),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_reads_the_same_in_training_and_afterwards(way):
    clean, table = learn(CLEAN), learn(SAVED[way])
    assert_same(table.examples, clean.examples)
    assert "left out" not in table.notices
    assert_same(clean.schema.examples("t.csv", Reading()), clean.examples)
    Path("t.csv").write_text(CLEAN, "utf-8")
    assert_same(table.schema.examples("t.csv", Reading()), clean.examples)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx", "frame"])
def test_every_format_reads_the_same(name):
    clean, frame = learn(CLEAN), FRAME.astype({"café": "category", "paid": "boolean"})
    (
        Path("t.csv.gz").write_bytes(gzip.compress(CLEAN.encode())),
        frame.set_axis(range(5, 29, 2)).to_parquet("t.parquet"),
        workbook(),
    )
    assert_same(learn(frame if name == "frame" else None, name).examples, clean.examples)
    assert_same(clean.schema.examples(frame if name == "frame" else name, Reading()), clean.examples)


def test_the_features_are_the_numbers_that_were_written():
    day = datetime.date(2020, 2, 3) - datetime.date(1970, 1, 1)
    assert learn(CLEAN).examples.x[1].tolist() == [1241.75, 2, day.days, 33, 0, 0, 0]  # a Monday, at midnight


@pytest.mark.parametrize(("first", "second"), [("cp1251", "utf-8"), ("utf-8", "cp1251"), ("cp1251", "cp1251")])
def test_a_wrongly_guessed_encoding_loses_no_column_or_category(first, second):
    text = "Город,Цена\n" + "".join(f"{['Москва', 'Казань'][n % 2]},{n}.5\n" for n in range(9))
    table = learn(text.encode(first), target="Цена")
    Path("next.csv").write_bytes(text.encode(second))
    assert_same(table.schema.examples("next.csv", Reading()), table.examples)
    assert learn(text.encode(first), target="Цена", encoding=first).schema.columns[0].levels == ["Казань", "Москва"]


@pytest.mark.parametrize("block", [2**23, 200])
def test_bad_rows_are_left_out_by_their_line_and_never_shifted(block, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", block)
    tall, short, long, unlabelled = (
        '1.5,"two\nlines",2020-01-01,True,\n',
        "1,x,a\n",
        "1,2,x,2020-01-01,True,a\n",
        "2.5,,,,\n",
    )
    table = learn("".join(["title\n", *LINES[:3], tall, "\n", short, *LINES[3:], unlabelled, long]))
    assert_same(table.examples, learn(CLEAN).examples)
    assert "wrong number of fields are left out: lines 8, 20" in table.notices
    assert "no target are left out: lines 5, 19" in table.notices


def test_without_a_header_columns_are_numbered_and_the_target_may_be_absent():
    clean, table = learn(CLEAN), learn("".join(LINES[1:]), target=5, no_header=True)
    assert_same(table.examples, clean.examples)
    FRAME.drop(columns="Label").to_csv("new.csv", header=False, index=False)
    assert torch.equal(next(table.schema.chunks("new.csv", Reading()))[1], clean.examples.x)
    FRAME.iloc[:, :3].to_csv("new.csv", header=False, index=False)
    with pytest.raises(ValueError, match="must have 5 or 4 columns"):
        next(table.schema.chunks("new.csv", Reading()))


def test_an_exact_name_comes_first():
    assert learn("a,A,b\n1,x,5\n2,y,7\n3,x,6\n", target="A").examples.y.tolist() == ["x", "y", "x"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"target": "Lable"}, "did you mean 'Label'"),
        (CLEAN, {"drop": ["sise"]}, "did you mean 'size'"),
        (CLEAN, {"encoding": "klingon"}, "--encoding"),
        (CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "--encoding"),
        (CLEAN.replace("noir", '"noir', 1).replace('"thé, vert"', "thé"), {}, "quote on line 4 is never closed"),
        ("", {}, "empty"),
        (LINES[0], {}, "0 rows"),
        (b"\0\1\2" * 9, {}, "not text"),
        (gzip.compress(CLEAN.encode())[:-20], {"name": "t.csv.gz"}, "unpacked"),
        (CLEAN, {"name": "t.parquet"}, "not a Parquet file"),
        (CLEAN, {"name": "t.xls"}, "save it again as .xlsx"),
        (None, {"name": "t.xlsx", "sheet": "Dta"}, "its sheets are 'Sheet', 'Data'"),
        ("a,Label\n1,x\n1,y\n", {}, "no column is left.*constant"),
        ("a," * 20_000 + "Label\n" + "1," * 20_000 + "x\n", {}, "limit is 20,000"),
        ("a,Label\n" + "".join(f"{n % 7},x{n}\n" for n in range(10_001)), {}, "limit is 10,000 classes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_named(content, options, message):
    workbook()
    with pytest.raises(ValueError, match=message):
        learn(content, **options)


def column(cells, beside=None, name="c", **options):
    """A table of those cells, a helper column and a target."""
    rows = [f"{cell};{beside or n % 3 * 2};{'ab'[n % 2]}\n" for n, cell in enumerate(cells)]
    return learn("".join([f"{name};other;Label\n", *rows]), **options)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234", "2,5", "-3"], {}, [1.234, 2.5, -3]),
        (["1,234", "1,234,567", "12,34,567"], {}, [1234, 1234567, 1234567]),
        (["1.234", "0.125", "7"], {}, [1.234, 0.125, 7]),
        (["1,234", "2,345"], {"beside": "0,5"}, [1.234, 2.345]),
        (["1,234", "2,345"], {"beside": "0.5"}, [1234, 2345]),
        (["1.234", "2.345"], {"decimal": "comma"}, [1234, 2345]),
        (["(1.5)", "−2%", "-$3", "£ 1'000", "5 EUR", "+6", "7-"], {}, [-1.5, -2, -3, 1000, 5, 6, -7]),
        (["1", "NA", "?", " ", "#DIV/0!", "null", "inf", "2", "3"], {}, [1, *[np.nan] * 6, 2, 3]),
        (["1", "2", "see note", "4"], {}, [1, 2, np.nan, 4]),
        (["-200,0", "-200", "2,5", "3", "unk"], {"na": [-200, "UNK"]}, [np.nan, np.nan, 2.5, 3, np.nan]),
        (["03/04/1970", "13/01/1970"], {}, [92, 12]),
        (["03/04/1970", "02/01/1970"], {"beside": "12/31/2020"}, [62, 31]),
        (["03/04/1970", "02/01/1970"], {"date_order": "day-first"}, [92, 1]),
        (["1970-01-02 12:00", "1970-02-30", "1970-01-03"], {}, [1.5, np.nan, 2]),
        (["18.00.00", "6:30 pm", "12:01 AM"], {}, [64800, 66600, 60]),
        (["10", "20", "007"], {"categories": "c"}, [1, 2, 0]),
        (["1", "low", "high"], {"numbers": "c"}, [1, np.nan, np.nan]),
    ],
)
def test_cells(cells, options, expected):
    np.testing.assert_array_equal(column(cells, **options).examples.x[:, 0], expected)


@pytest.mark.parametrize(
    ("cells", "flag"),
    [(["1,234", "12"], "--decimal"), (["1.234", "12"], "--decimal"), (["03/04/2020", "1/1/2021"], "--date-order")],
)
def test_what_nothing_settles_is_refused_with_its_flag(cells, flag):
    with pytest.raises(ValueError, match=f"{cells[0]}.* in column 'c'.*{flag}"):
        column(cells)


def test_a_later_file_is_read_in_trainings_style_unless_it_shows_its_own():
    schema = learn("n;d;Label\n2,5;25/01/1970;a\n3;01/01/1970;b\n").schema
    for rows, expected in (("1,234;02/01/1970\n", [1.234, 1]), ("1,234;02/01/1970\n0.5;01/25/1970\n", [1234, 31])):
        Path("new.csv").write_text("n;d\n" + rows)
        assert next(schema.chunks("new.csv", Reading()))[1][0, :2].tolist() == expected


@pytest.mark.parametrize(
    ("name", "cells", "reading"),
    [
        ("c", [f"AB-{n}" for n in range(50)], "left out: identifier"),
        ("c", [f"a remark about case {n}" for n in range(50)], "left out: free text"),
        ("PassengerId", [n * 37 % 101 for n in range(50)], "left out: identifier"),
        ("c", range(1, 51), "left out: identifier"),
        ("n", range(1001, 1201), "left out: identifier"),
        ("day", range(1, 201), "number"),
        ("age", range(18, 90), "number"),
        ("c", ["x"] * 50, "left out: constant"),
        ("store_id", [n % 5 for n in range(50)], "category, 5 levels"),
        ("price", [n * 37 % 101 for n in range(50)], "number"),
        ("year", range(1950, 2000), "number"),
        ("paid", [n * 37 % 101 for n in range(50)], "number"),
        ("c", ["M", "F"] * 25, "category, 2 levels"),
        ("c", ["0", "1", "2", "3+"] * 12, "category, 4 levels"),
    ],
)
def test_which_columns_are_used(name, cells, reading):
    assert column(cells, name=name).readings[name] == reading


def target(cells, **options):
    return learn("x,Label\n" + "".join(f"{n * 37 % 11},{cell}\n" for n, cell in enumerate(cells)), **options)


@pytest.mark.parametrize(
    ("cells", "options", "y", "classes", "notice"),
    [
        (["None", "Mild", "NA", ""], {}, ["None", "Mild", "NA"], 3, "'NA' in the target is kept as a class"),
        (["None", "Mild", "NA"], {"na": "NA"}, ["None", "Mild"], 2, "line 4"),
        (["1", "2", "None", "1"], {}, ["1", "2", "None", "1"], 3, "kept as a class"),
        (["Yes", "no", "yes ", "Yes"], {}, ["Yes", "no", "Yes", "Yes"], 2, ""),
        (["True", "False", "True"], {}, [True, False, True], 2, ""),
        (["2.0", "4", "NA", "2"], {}, [2, 4, 2], 2, "line 4"),
        (["1", "2", "3"], {}, [1, 2, 3], 3, ""),
        (["0", "2.0", "1"], {}, [0, 2, 1], 3, ""),
        (["3", "4", "5", "9"], {}, [3, 4, 5, 9], 0, ""),
        (["0", "1", "3"], {}, [0, 1, 3], 0, ""),
        (list(map(str, range(21))), {}, list(range(21)), 0, ""),
        (["007", "042", "113"], {}, ["007", "042", "113"], 3, ""),
        (["1.1", "1.10", "1.2"], {}, ["1.1", "1.10", "1.2"], 3, ""),
        (["1.10", "1.25", "1.50"], {}, [1.1, 1.25, 1.5], 0, ""),
        (["<=50K", ">50K"], {}, ["<=50K", ">50K"], 2, ""),
        (["0", "1", "2", "3+"], {}, ["0", "1", "2", "3+"], 4, ""),
        (["1", "2", "3"], {"task": "classification"}, [1, 2, 3], 3, ""),
        (["1.5", "2", "oops", "3"], {}, [1.5, 2, 3], 0, "such as 'oops'"),
    ],
)
def test_targets(cells, options, y, classes, notice):
    table = target(cells, **options)
    assert (table.examples.y.tolist(), len(table.schema.target.labels)) == (y, classes)
    assert notice in table.notices


def test_a_code_for_missing_is_pointed_out_and_in_the_target_must_be_settled():
    cells = [n / 4 for n in range(40)] + [-200] * 5
    assert "pass --na -200" in column(cells).notices
    with pytest.raises(ValueError, match=r"--na -200.*--not-na -200"):
        target(cells)
    assert (len(target(cells, na=-200).examples.y), len(target(cells, not_na=-200).examples.y)) == (40, 45)
    assert len(target([0] * 20 + list(range(500, 520))).examples.y) == 40  # many zeros are no code


@pytest.mark.parametrize("classify", [True, False])
def test_a_column_that_determines_the_target_is_pointed_out(classify):
    honest, noise = np.random.default_rng(0).normal(size=(2, 600))
    y = honest + noise
    table = learn(pd.DataFrame({"honest": honest, "leak": 3 * y, "Label": y > 0 if classify else y}))
    assert table.notices.count("all but determines") == table.notices.count("'leak' all but") == 1


def test_a_damaged_table_is_read_or_refused_in_words():
    chance, schema, outcomes = random.Random(0), learn(CLEAN).schema, set()
    for _ in range(150):
        content = bytearray(CLEAN.encode())
        for _ in range(chance.randint(1, 6)):
            place = chance.randrange(len(content))
            content[place : place + chance.choice([0, 1, 40])] = chance.choice(
                [b"", b'"', b",", b"\n", b"\r", b"\xff", b"-", b"9e999"]
            )
        for read in (lambda: learn(bytes(content)).examples, lambda: schema.examples("t.csv", Reading())):  # noqa: B023
            try:
                with warnings.catch_warnings(action="ignore"):
                    examples = read()
                assert len(examples.x) == len(examples.y)
                assert not examples.x.isinf().any()
                outcomes.add("read")
            except ValueError as error:
                assert type(error.__cause__) is ValueError
                assert re.search(r"^t\.csv: .*(; |empty|nothing to score)", str(error), re.S)
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}
