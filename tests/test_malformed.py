"""Whatever a reader is given, it has the right result or an error that the command line prints as one line.

Each test also draws input that is sound, which must be read rightly, so refusing everything does not pass.
"""

import io
import json
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from mlp_torch import load
from mlp_torch.data import sources
from mlp_torch.lightning import MLPModule
from mlp_torch.lightning.folder import RunFolder
from mlp_torch.lightning.run import Run
from mlp_torch.lightning.training import Training
from mlp_torch.recipe import Reading, Recipe

pytestmark = pytest.mark.filterwarnings("ignore")

FROZEN = Path(__file__).with_name("format1")
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
DATA = {name: each["data"] for name, each in EXPECTED.items()}
TABLE = (FROZEN / "table.csv").read_bytes()
ROW, NPZ = TABLE.splitlines()[2], (FROZEN / "classes.npz").read_bytes()
SNIPPETS = st.sampled_from(
    [b'"', b",", b";", b"\t", b"\n", b"\r", b"\0", b"\xff\xfe", b"\xe9", b"-", b"1e999", b"nan", b" "]
)
CELLS = st.text(max_size=5) | st.sampled_from(
    ["", "1", "2,5", "-0", "1e308", "inf", "NA", "31/02/2020", "9999-12-31", "25:61", "true"]
)
VALUES = st.sampled_from(
    [None, 0, -1, 3, 10**9, 0.5, float("nan"), True, "", "relu", [], [0], ["a"], {}, torch.zeros(0), torch.ones(2, 2)]
)


def refusing(unless):
    """Input may be refused, unless it is sound."""
    return nullcontext() if unless else suppress(ValueError, OSError)


@st.composite
def damaged(draw, content):
    """Cut short, or with some bytes changed, dropped or added; or, now and then, as it was."""
    content = bytearray(content)
    for _ in range(draw(st.integers(0, 3))):
        start, length = draw(st.integers(0, len(content))), draw(st.sampled_from([0, 1, 1, 1, 9, len(content)]))
        content[start : start + length] = draw(SNIPPETS | st.binary(max_size=1))
    return bytes(content)


@st.composite
def altered(draw, content):
    """With one value, at any depth, replaced or left out."""
    if not (isinstance(content, dict | list) and content and draw(st.integers(0, 9))):
        return draw(VALUES)
    content = content.copy()
    key = draw(st.sampled_from(list(content) if isinstance(content, dict) else range(len(content))))
    if draw(st.integers(0, 7)):
        content[key] = draw(altered(content[key]))
    else:
        del content[key]
    return content


def outputs(predictor, name):
    return predictor.outputs(predictor.read(str(FROZEN / DATA[name]), Reading()).x)


def prepared(data, **options):
    training = Training(Recipe(data=data, hidden=[2], epochs=1, device="cpu", **options))
    assert all(x.isfinite().all() for x in training.course.job.training.x)
    assert len(training.predictor().predict(training.examples.x)) == len(training.y)
    return training


@given(content=damaged(TABLE))
@example(content=TABLE)
@example(content=b"a,y\n1,\n2,\n")
def test_a_damaged_table(content, folder):
    Path("t.csv").write_bytes(content)
    with refusing(unless=content == TABLE):
        training = prepared("t.csv", target="y")
    if content == TABLE:
        assert training.y[:, 0].tolist() == [line.rpartition(",")[2] for line in TABLE.decode().splitlines()[1:]]


@given(st.lists(st.lists(CELLS, min_size=1, max_size=4), max_size=12), st.sampled_from(",;\t"), st.booleans())
@example([], ";", True)
def test_a_table_of_odd_cells(folder, rows, separator, sound):
    rows = [[str(n * n / 4), "pq"[n % 2], "uv"[n // 3]] for n in range(6)] if sound else rows
    Path("t.csv").write_bytes("\n".join(map(separator.join, [["a", "b", "y"], *rows])).encode(errors="replace"))
    with refusing(unless=sound):
        training = prepared("t.csv", target="y")
    if sound:
        assert training.examples.x.tolist() == [[n * n / 4, n % 2] for n in range(6)]
        assert "".join(training.y[:, 0]) == "uuuvvv"


@given(line=damaged(ROW), row=st.integers(1, 40))
@example(line=ROW, row=7)
@example(line=b'0.11,",2020-01-\n0,n,high', row=38)
def test_a_damaged_row_changes_no_other_rows_prediction(line, row, folder):
    predictor, lines = load(FROZEN / "table.ckpt"), TABLE.splitlines()
    lines[row] = line
    Path("t.csv").write_bytes(b"\n".join(lines))
    with refusing(unless=line == ROW):
        found, clean = (predictor.predict_proba(path) for path in ("t.csv", FROZEN / "table.csv"))
        np.testing.assert_allclose(found[: row - 1], clean[: row - 1], atol=1e-6)
        np.testing.assert_allclose(found[len(found) - 40 + row :], clean[row:], atol=1e-6)
        assert line != ROW or np.allclose(found[row - 1], clean[1], atol=1e-6)


@given(content=damaged(NPZ))
@example(content=NPZ)
def test_a_damaged_npz(content, folder):
    Path("a.npz").write_bytes(content)
    with refusing(unless=content == NPZ), np.load(FROZEN / "classes.npz") as clean:
        found = sources.read("a.npz")
        assert (found.x.numpy() == clean["x"]).all() and (found.y[:, 0] == clean["y"]).all()


@given(data=st.data(), rows=st.integers(0, 9), name=st.sampled_from(["x", "points"]))
def test_odd_arrays(data, rows, name, folder):
    kinds = st.sampled_from(["f4", "f4", ">f8", "f2", "g", "i1", "u8", "?", "c8", "U2", "S2", "M8[s]"])
    shapes = [
        st.sampled_from(each)
        for each in ([(rows, 2), (rows,), (rows, 12, 3), (rows, 0), ()], [(rows,), (rows, 2), (3,), ()])
    ]
    x, y = (data.draw(arrays.arrays(kinds, shape)) for shape in shapes)
    np.savez("a.npz", y=y, **{name: x})
    with refusing(unless=False):
        prepared("a.npz")
    if x.dtype.kind in "biuf":  # the same type, with values that are sound
        x = (np.arange(12).reshape(6, 2) % 3 > 0).astype(x.dtype)
        np.savez("a.npz", y=np.arange(6) % 2, **{name: x})
        training = prepared("a.npz")
        assert (training.examples.x.tolist(), training.targets.labels) == (x.tolist(), [[0, 1]])


def test_booleans_are_features(cli):
    np.savez("a.npz", x=np.eye(4, dtype=bool)[np.arange(40) % 4], y=np.arange(40) % 2)
    assert "accuracy 100.00%" in cli("train a.npz --hidden --lr 0.1 --epochs 50").out


@given(data=st.data(), suffix=st.sampled_from([".xyz", ".off", ".obj", ".npy"]))
def test_a_damaged_cloud(data, suffix, folder):
    np.save(array := io.BytesIO(), np.eye(3))
    texts = {".xyz": b"0 0 1\n1 0 0\n0 1 0\n", ".off": b"OFF\n3 1 0\n0 0 1\n1 0 0\n0 1 0\n3 0 1 2\n"}
    texts |= {".obj": b"v 0 0 1\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", ".npy": array.getvalue()}
    for content in (texts[suffix], data.draw(damaged(texts[suffix]))):
        Path("a" + suffix).write_bytes(content)
        with refusing(unless=content == texts[suffix]):
            points = sources.read("a" + suffix, labelled=False, clouds=True, points=9).x
            assert points.isfinite().all()
            if content == texts[suffix]:  # the triangle's corners, or points between them
                assert points.shape[1:] in ((3, 3), (9, 3)) and points.min() >= 0 and np.allclose(points.sum(2), 1)


@given(data=st.data(), name=st.sampled_from([*DATA, "trainer"]))
def test_a_damaged_checkpoint(data, name, folder):
    whole, opened = (
        (FROZEN / f"{name}.ckpt").read_bytes(),
        MLPModule.load_from_checkpoint if name == "trainer" else load,
    )
    expected = opened(FROZEN / f"{name}.ckpt").state_dict()
    Path("a.ckpt").write_bytes(content := data.draw(damaged(whole)))
    with refusing(unless=content == whole):
        torch.testing.assert_close(opened("a.ckpt").state_dict(), expected, rtol=0, atol=0)


@given(data=st.data(), name=st.sampled_from(list(DATA)))
def test_an_altered_checkpoint(data, name, folder):
    content = torch.load(FROZEN / f"{name}.ckpt", weights_only=True)
    torch.save(content, "a.ckpt")
    assert torch.equal(outputs(load("a.ckpt"), name), outputs(load(FROZEN / f"{name}.ckpt"), name))
    torch.save(data.draw(altered(content)), "a.ckpt")
    with refusing(unless=False):
        predictor = load("a.ckpt")
        assert len(predictor.targets.decode(found := outputs(predictor, name))) == len(found)


@given(data=st.data(), sound=st.integers(0, 9).map(lambda n: n == 0))
def test_an_altered_state_to_resume(data, sound, folder):
    content = torch.load(FROZEN / "last.ckpt", weights_only=True)
    history = content["training"]["loop"]["history"]
    content["training"] = content["training"] if sound else data.draw(altered(content["training"]))
    shutil.rmtree("run", ignore_errors=True), Path("run").mkdir(), torch.save(content, "run/last.ckpt")
    recipe = Recipe(data=str(FROZEN / "classes.npz"), hidden=[4], epochs=10, dropout=0, lr=0.03, device="cpu")
    with refusing(unless=sound):
        course = Run(Training(recipe), RunFolder(Path("run"))).course
        assert not sound or course.history == history != []
        course.run(10)
        RunFolder(Path("run")).write_history(course.history)
        assert course.finished


@pytest.mark.parametrize("hidden", [torch.ones(2), [torch.ones(2)]])
def test_a_saved_option_that_is_no_plain_value(hidden, cli):
    content = torch.load(FROZEN / "last.ckpt", weights_only=True)
    content["training"]["recipe"]["hidden"] = hidden
    Path("run").mkdir(), torch.save(content, "run/last.ckpt"), shutil.copy(FROZEN / "classes.npz", ".")
    assert "incomplete or altered" in cli("train classes.npz --hidden 4 --out run --resume", 1).err
