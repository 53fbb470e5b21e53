import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mlp_torch
from mlp_torch import backpropagate, draw
from mlp_torch.cli.example import build
from mlp_torch.losses import LOSSES, MarginLoss
from mlp_torch.recipe import Reading

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "checkpoints/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, folder):
    names = {}
    for example in examples(page):
        exec(example, names)
    assert "torch" in names


def test_the_worked_example_and_its_graph_are_the_librarys():
    cells = re.findall(r"\| (\S+) \| `(.+?)`", (ROOT / "docs/backprop.md").read_text(encoding="utf-8"))
    written = {name: torch.tensor(json.loads(value), dtype=torch.float64) for name, value in cells}
    case = build(None, None, Reading(), str(ROOT / "docs/example.json"), None, 0, "cpu", sizes=[2, 3, 2])
    tape = backpropagate(case.model, case.loss, case.x, case.y)
    first, hidden, last, _ = tape.nodes
    found = {"x": case.x, "y": torch.eye(2)[case.y], "a₁": hidden.output, "p": last.output.softmax(1), "L": tape.loss}
    found |= {"∂a₁": hidden.grad_output, "∂x": tape.grad_input}
    for n, node in (("₁", first), ("₂", last)):
        found |= {f"W{n}": node.weights["weight"], f"b{n}": node.weights["bias"], f"z{n}": node.output}
        found |= {f"∂W{n}": node.grads["weight"], f"∂z{n}": node.grad_output}
    rounded = {name: value.squeeze(0).double().round(decimals=3) for name, value in found.items()}
    torch.testing.assert_close(rounded, written, rtol=0, atol=1e-12)
    assert draw(tape).svg == (ROOT / "docs/graph.svg").read_text(encoding="utf-8"), "run `make pictures`"


def test_the_architecture_pages_activation_and_loss_need_one_file_each(folder):
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    package = shutil.copytree(ROOT / "mlp_torch", folder / "mlp_torch")
    classes, entries = re.findall(r"^```py\n(.*?)^```", page, re.S | re.M), re.findall(r'`(".+?)` in `(\w+)`', page)
    for file, source, (entry, table) in zip(("activations.py", "losses.py"), classes, entries, strict=True):
        start = re.search(rf"^{table}: .*", text := (package / file).read_text(encoding="utf-8"), re.M)[0]
        (package / file).write_text(text.replace(start, f"{source}\n{start}{entry},"), encoding="utf-8")
    options = re.search(r"mlp-torch check (.*)", page)[1]
    lines = [f"check {options}", f"train xor {options} --epochs 20 --engine manual --device cpu"]
    program = f"from mlp_torch.cli import main; raise SystemExit(any(main(line.split()) for line in {lines}))"
    done = subprocess.run([sys.executable, "-X", "utf8", "-c", program], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "ExponentialLoss" in done.stdout and "Softsign" in done.stdout
    assert float(re.search(r"test +accuracy ([\d.]+)%", done.stdout)[1]) > 95


def test_the_reference_has_every_public_name_and_option(cli):
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in mlp_torch.__all__ if not re.search(rf"`{name}[`(]", page)] == []
    commands = ("train", "evaluate", "predict", "export", "check", "graph", "plot cloud")
    helps = "".join(cli(f"{command} --help").out for command in commands)
    assert set(re.findall(r"`(--[\w-]+)`", page)) == set(re.findall(r"^  (--[\w-]+)", helps, re.M))


def test_which_stand_ins_bound_the_0_1_loss():
    margin = torch.arange(-500, 500, dtype=torch.float64) / 100
    curves = {name: kind.value(margin, margin**0) for name, kind in LOSSES.items() if issubclass(kind, MarginLoss)}
    curves |= {"logistic / ln 2": curves["logistic"] / math.log(2), "perceptron · 1e9": curves["perceptron"] * 1e9}
    bounds = {name for name, curve in curves.items() if (curve >= curves["zero_one"]).all()}
    assert bounds == {"zero_one", "hinge", "squared", "logistic / ln 2"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
