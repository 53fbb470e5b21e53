"""The command line's options. Those of `train` are the fields of `Recipe`."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_origin

from mlp_torch.config_file import RECIPE_TYPES, item_type, options_text, read_options
from mlp_torch.recipe import Clouds, Columns, Reading, Recipe
from mlp_torch.settings import Settings
from mlp_torch.text import printable

DECLARED = {field.name: field for field in fields(Recipe)}
HELP = {name: field.metadata["help"] for name, field in DECLARED.items()}
RUN_TYPES = {"out": str, "resume": bool, "force": bool}  # the options of `train` that do not decide its result


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)}\nSee `{self.prog} --help`.\n")


class Once(Action):
    """For an option that names a column or a file, where a second value must not silently replace the first."""

    def __call__(self, parser: ArgumentParser, options: Namespace, value: Any, flag: str | None = None) -> None:
        if (before := getattr(options, self.dest, None)) not in (None, value):
            parser.error(f"{flag} takes one value, but was given {before!r} and {value!r}; keep one")
        setattr(options, self.dest, value)


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and the arguments of its module's `run`."""
    parser = Parser(prog="mlp-torch", description="Train multilayer perceptrons on a hand-derived backward pass.")
    makers = {"train": _train, "evaluate": _evaluate, "predict": _predict, "export": _export, "check": _check}
    commands = _add_commands(parser, "command", {name: make() for name, make in makers.items()} | _pictures())
    _add_commands(commands["plot"], "kind", _plots())
    options = vars(parser.parse_args(list(arguments) or ["--help"]))
    if (command := options.pop("command")) == "train":
        return command, _training(commands["train"], options)
    if "data" in options:
        options["reading"] = Reading(**{f.name: options.pop(f.name) for f in fields(Reading) if f.name in options})
    return command, options


def _add_commands(parser: Parser, name: str, described: dict[str, Parser]) -> dict[str, Parser]:
    commands = parser.add_subparsers(dest=name, required=True)
    return {
        word: commands.add_parser(
            word, parents=[own], add_help=False, help=own.description, description=own.description
        )
        for word, own in described.items()
    }


def _training(parser: Parser, flags: dict[str, Any]) -> dict[str, Any]:
    """Flags overrule the files of options, and a later file an earlier one."""
    options: dict[str, Any] = {}
    for path in (paths := flags.pop("config")):
        try:
            options |= read_options(Path(path).expanduser(), RECIPE_TYPES | RUN_TYPES)
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {path!r} ({error.strerror})" if isinstance(error, OSError) else str(error))
    options = {name: value for name, value in (options | flags).items() if value is not None}
    recipe = Recipe(**{name: value for name, value in options.items() if name in DECLARED})
    if options["print_config"]:
        print(options_text(recipe), end="")
        parser.exit()
    if options.get("resume") and not options.get("out"):
        raise ValueError("--resume needs --out, the folder of the run to continue")
    return {"recipe": recipe, "configs": paths, **{name: options.get(name) for name in RUN_TYPES}}


def _add_options(parser: Parser, title: str, names: Iterable[str]) -> None:
    """Those fields of `Recipe`, as flags. One that is not given is left out, so a list never adds to its default."""
    section = parser.add_argument_group(title)
    for name in names:
        kind, default = RECIPE_TYPES[name], DECLARED[name].default
        form: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": item_type(kind)}
        if get_origin(kind) is list:
            form |= {"nargs": "*", "action": "extend"}
        elif name in ("target", "split_by", "test", "sheet"):
            form["action"] = Once
        usual = f" (default: {default})" if type(default) in (int, float, str) else ""
        section.add_argument("--" + name.replace("_", "-"), default=SUPPRESS, help=HELP[name] + usual, **form)


def _add_out(parser: Parser, help: str, default: Any = None) -> None:
    parser.add_argument("--out", default=default, help=help)
    forced = "replace files that this command did not write"
    parser.add_argument("--force", action="store_true", default=SUPPRESS if default is SUPPRESS else False, help=forced)


def _train() -> Parser:
    parser = Parser(description="Train a model and save it in a folder of its own.")
    parser.add_argument("data", nargs="?", default=SUPPRESS, help=HELP["data"])
    _add_out(parser, "the run's folder; by default a new one under checkpoints/", SUPPRESS)
    parser.add_argument("--resume", action="store_true", default=SUPPRESS, help="continue the run in --out")
    parser.add_argument(
        "--config", action="append", default=[], help="a YAML file of options, like a run's config.yaml"
    )
    parser.add_argument("--print_config", action="store_true", help="print all options as YAML, and do not train")
    _add_options(parser, "a table's columns", Columns.__annotations__)
    _add_options(parser, "reading", Reading.__annotations__)
    _add_options(parser, "point clouds", Clouds.__annotations__)
    _add_options(
        parser, "task and network", (n for n in Recipe.__annotations__ if n not in ("data", *Settings.__annotations__))
    )
    _add_options(parser, "training", Settings.__annotations__)
    return parser


def _evaluate() -> Parser:
    parser = _using_a_model("Score a saved model on labelled data.")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    return parser


def _predict() -> Parser:
    parser = _using_a_model("Write a saved model's predictions as CSV, one row per input row.")
    _add_out(parser, "the file to write; by default stdout")
    parser.add_argument("--proba", action="store_true", help="add each class's probability")
    parser.add_argument("--keep", nargs="+", action="extend", default=[], help="a table's columns to copy beside them")
    return parser


def _export() -> Parser:
    parser = Parser(description="Write a saved model as ONNX or as a plain state_dict, to use without this package.")
    parser.add_argument("checkpoint", help="a run's model.ckpt")
    _add_out(parser, "an .onnx or a .pt file; by default beside the checkpoint")
    parser.add_argument("--format", choices=("onnx", "state_dict"), help="by default as --out ends, else onnx")
    parser.add_argument("--dtype", help="of the graph's input: float32, or float64 where data needs it")
    return parser


def _check() -> Parser:
    parser = _on_an_example("Compare hand-derived gradients with autograd's and with central differences.")
    parser.add_argument("--grads", action=Once, help="your own gradients by parameter name: .json, .npz or .pt")
    parser.add_argument("--atol", type=float, default=0.0, help="how far those may be off: 0.005 for two decimals")
    parser.add_argument("--rounding", help="also show the error of float32, bfloat16 or float16")
    parser.add_argument("--json", action="store_true", help="print the report, and a small network's values, as JSON")
    return parser


def _pictures() -> dict[str, Parser]:
    parser = _on_an_example("Draw one forward and backward pass, or a network's neurons.")
    _add_out(parser, "an .svg, or an .html page that steps through it; by default graph.svg", "graph.svg")
    parser.add_argument("--view", default="graph", help="graph (the default) or neurons")
    parser.add_argument("--check", action="store_true", help="check the gradients, and mark each node")
    return {"graph": parser, "plot": Parser(description="Save a plot.")}


def _on_an_example(description: str) -> Parser:
    parser = Parser(description=description)
    parser.add_argument("checkpoint", nargs="?", help="a run's model.ckpt; by default a new network")
    parser.add_argument("data", nargs="?", help="the data to take the checkpoint's rows from")
    _add_options(parser, "reading", Reading.__annotations__)
    parser.add_argument(
        "--sizes", type=int, nargs="+", action="extend", help="input, hidden and output widths; by default 3 4 2"
    )
    for name, kind in (("activation", str), ("loss", str), ("dropout", float)):
        parser.add_argument(f"--{name}", type=kind, help=HELP[name].partition(";")[0])
    parser.add_argument("--norm", help="batch or layer")
    parser.add_argument("--values", action=Once, help="a file that sets x, y or parameters, by name")
    parser.add_argument(
        "--batch-size", type=int, help="by default 2, 4 with --norm, or with a checkpoint 32 rows or 4 clouds"
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the weights, the rows and the probes")
    parser.add_argument("--device", default="cpu", help=HELP["device"] + " (default: cpu)")
    return parser


def _plots() -> dict[str, Parser]:
    kinds = {
        "losses": Parser(description="The five classification losses against the margin."),
        "activations": Parser(description="Each activation with its derivative."),
        "curves": Parser(description="A run's loss by epoch."),
        "boundary": _using_a_model("The decision boundary of a model with two features."),
        "confusion": _using_a_model("The confusion matrix, or for regression the predictions against the truth."),
        "cloud": _using_a_model("A point cloud, with the critical points that decide a PointNet's answer."),
    }
    kinds["cloud"].add_argument("--row", type=int, default=0, help="which cloud of the data, counting from 0")
    kinds["curves"].add_argument("run", help="the run's folder")
    for name, parser in kinds.items():
        _add_out(parser, f"a .png, .svg or .pdf file; by default {name}.png")
    return kinds


def _using_a_model(description: str) -> Parser:
    parser = Parser(description=description)
    parser.add_argument("checkpoint", help="a run's model.ckpt")
    parser.add_argument("data", help="a file, a folder of clouds, or a data set's name for its test split")
    _add_options(parser, "reading", Reading.__annotations__)
    return parser
