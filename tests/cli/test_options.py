"""Options are taken as typed, none is ignored, and absurd ones are refused before the work."""

import shlex
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch

from mlp_torch import load, memory
from mlp_torch.cli.parser import parse
from mlp_torch.data import sources
from mlp_torch.lightning import MLPModule

QUICK = ["--hidden", "4", "--epochs", "2"]
FORMAT_1 = Path(__file__).parents[1] / "format1"


def table(name="t.csv", columns=("a", "b"), target="y", labels=("p", "q")):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, len(columns))), columns=columns)
    frame.assign(**{target: list(labels) * 30}).to_csv(name, index=False)


def recipe_of(*words):
    return parse(["train", *words])[1]["recipe"]


@pytest.mark.parametrize("text", ["#n", "null", "~", "1e3", "007", "no", "a: b", "[x]", "é\x1b'\"", "-", ""])
def test_text_is_taken_as_typed_and_survives_config_yaml(text, cli):
    flags = ["--target", text, "--drop", text, "--test", text, "--na", text]
    recipe = recipe_of(*flags)
    assert (recipe.target, recipe.drop, recipe.test, recipe.na) == (text, [text], text, [text])
    Path("c.yaml").write_text(cli(["train", *flags, "--print_config"]).out, "utf-8")
    assert recipe_of("--config", "c.yaml") == recipe


def test_a_config_written_by_hand(folder):
    Path("c.yaml").write_text(
        "target: 1e3\ndrop: [007, null, no]\nna: -200\nlr: 1e-4\nno-header: yes\ntest: null\nhidden: []"
    )
    recipe = recipe_of("--config", "c.yaml")
    assert (recipe.target, recipe.drop, recipe.na, recipe.lr) == ("1e3", ["007", "null", "no"], ["-200"], 1e-4)
    assert (recipe.no_header, recipe.test, recipe.hidden) == (True, None, [])
    assert recipe_of("--drop", "a", "--config", "c.yaml", "--drop", "b", "c").drop == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("split_by: #patient", "starts with #"),
        ("target: a\ntarget: b", "line 2: target is set twice"),
        ("target: [a, b]", "takes one value"),
        ("epochs: 1.5", "whole number"),
        ("epoch: 3", "did you mean 'epochs'"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_config_that_is_not_clear_is_refused(text, words, cli):
    Path("c.yaml").write_text(text)
    assert words in cli("train --config c.yaml", 2).err


def test_repeated_lists_add_up_and_a_second_column_or_file_is_refused(cli):
    assert recipe_of("--hidden", "8", "--hidden", "4", "2").hidden == [8, 4, 2]
    assert parse(["predict", "m", "d", "--keep", "a", "--keep", "b"])[1]["keep"] == ["a", "b"]
    for option in ("--target", "--split-by", "--test", "--sheet"):
        assert (
            f"{option} takes one value, but was given 'a' and 'b'" in cli(f"train t.csv {option} a {option} b", 2).err
        )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train xor --optimizer sgd --beta2 0.9", "beta2 is for"),
        ("train xor --schedule constant --warmup 0.2", "warmup is for"),
        ("train xor --hidden --dropout 0.5", "--dropout is for hidden layers"),
        ("train xor --data-dir data", "--data-dir is for mnist"),
        ("train xor --not-na 3", "--not-na is for"),
        ("train t.csv --target y --sheet 2", "--sheet is for a workbook"),
        ("train t.csv --target y --split-by a --validation 0", "--validation is 0"),
        ("train t.csv --target y --numbers a --categories a", "named by two"),
        ("train t.csv --target y --dates a", "no cell of 'a'"),
        (f"predict {FORMAT_1}/mlp.ckpt xor --na 3", "--na is for a table"),
        (f"evaluate {FORMAT_1}/table.ckpt t.parquet --encoding cp1251", "--encoding is for"),
        ("check --no-header", "--no-header is for a table"),
        ("check --atol 0.1", "--grads"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(line, words, cli):
    table()
    assert words in cli(line, 1).err


@pytest.mark.parametrize(
    "options",
    ["--members 1000000", "--members 9000", f"--hidden {10**20}", "--hidden" + " 1" * 20_000, "--devices 500"],
    ids=lambda text: text[:20],
)
def test_absurd_sizes_are_refused_before_the_data_is_read(options, cli, monkeypatch):
    monkeypatch.setattr(memory, "memory_size", lambda device: 4e9), monkeypatch.setattr(sources, "read", None)
    assert any(remedy in cli(f"train xor {options}", 1).err for remedy in ("fewer", "narrower", "lower --devices"))


@pytest.mark.parametrize("kind", ["members", "empty members", "layers"])
def test_a_checkpoint_that_declares_more_layers_than_it_holds_builds_none(kind, folder, monkeypatch):
    plain, trainer = (torch.load(FORMAT_1 / name, weights_only=True) for name in ("mlp.ckpt", "trainer.ckpt"))
    model = {"type": "Ensemble", "members": []} if kind == "empty members" else plain["model"]
    for _ in range(9 * (kind != "layers")):
        model = {"type": "Ensemble", "members": [model] * 10, "link": None}
    plain["model"] = trainer["hyper_parameters"]["model"] = model | ({"sizes": [1] * 9000} if kind == "layers" else {})
    monkeypatch.setattr(torch.nn, "Linear", None)
    for content, opened in ((plain, load), (trainer, MLPModule.load_from_checkpoint)):
        torch.save(content, "a.ckpt")
        with pytest.raises(ValueError, match="declares more layers"):
            opened("a.ckpt")


def test_control_characters_reach_neither_the_terminal_nor_an_svg(cli):
    table(columns=("\x1b[31mred", "b\x07"), labels=("\x1b[0mp", "q\x08"))
    printed = [*cli(["train", "t.csv", "--target", "y", "--out", "run", *QUICK]), *cli("train t.csv --target \x1b", 1)]
    assert all(line.isprintable() for text in printed for line in text.splitlines()) and r"\x1b[31mred" in printed[1]
    for kind in ("confusion", "boundary"):
        cli(f"plot {kind} run/model.ckpt t.csv --out {kind}.svg")
        assert ElementTree.parse(f"{kind}.svg")


@pytest.mark.parametrize("name", ["it's $HOME", "two\nlines", "-dash", "bell\x07"])
def test_suggested_commands_can_be_pasted(name, cli):
    def words_in_bash(text):
        return subprocess.check_output(["bash", "-c", f"printf '%s\\0' {text}"], text=True).split("\0")[:-1]

    table(f"{name}.csv")
    frame = pd.read_csv(f"{name}.csv")
    frame.assign(**{name: frame.y == "p"}).to_csv(f"{name}.csv", index=False)
    printed = cli(["train", f"./{name}.csv", "--target", "y", f"--out={name}", *QUICK])
    assert recipe_of("--target", "y", *words_in_bash(printed.err.split(" pass ")[1].split("\ndata")[0])).drop == [name]
    cli(words_in_bash(printed.out.partition("\nnext")[2])[1:])
    assert len(pd.read_csv("predictions.csv")) == 60


def test_a_table_of_two_columns_gets_its_boundary_and_kept_columns_get_their_own_names(cli):
    table(columns=("height", "prediction"))
    assert "validation" in cli(["train", "t.csv", "--target", "y", "--out", "run", *QUICK]).out
    assert Path("run/results.png").exists()
    header = cli(shlex.split("predict run/model.ckpt t.csv --keep prediction height height")).out.splitlines()[0]
    assert header == "prediction (input),height,prediction"
