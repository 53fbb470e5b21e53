"""Trains the models in checkpoints/ again, and prints each one's row of the table in its README."""

import argparse
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from mlp_torch import load
from mlp_torch.cli import main as command
from mlp_torch.recipe import Reading

FOLDER = Path(__file__).parents[1] / "checkpoints"
OPTIONS = {"xor": "--hidden 8 --dropout 0 --lr 0.01", "digits": "", "fashion-mnist": "", "shapes": ""}


def build(name: str, data_dir: str | None) -> str:
    data_dir = data_dir if name == "fashion-mnist" else None
    line = f"train {name} {OPTIONS[name]}".strip()
    with TemporaryDirectory() as run, redirect_stdout(sys.stderr):
        if status := command(
            [*line.split(), "--device", "cpu", "--out", run, *(["--data-dir", data_dir] if data_dir else [])]
        ):
            raise SystemExit(status)
        path = shutil.copyfile(Path(run, "model.ckpt"), FOLDER / f"{name}.ckpt")
    predictor = load(path)
    test = predictor.read(name, Reading(data_dir=data_dir))
    scores = predictor.evaluate(test.x, test.y)
    return f"| `{path.name}` | `mlp-torch {line}` | {scores['accuracy']:.1%} of {scores['rows']:,} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=OPTIONS, default=list(OPTIONS), help="which to train")
    parser.add_argument("--data-dir", help="where Fashion-MNIST is, or is downloaded to")
    options = parser.parse_args()
    print(*(build(name, options.data_dir) for name in options.only), sep="\n")


if __name__ == "__main__":
    main()
