"""The command line's options. Those of `train` are the fields of `Recipe`."""

from argparse import SUPPRESS
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, fields
from typing import Any, NoReturn, get_args, get_origin

from jsonargparse import ArgumentParser

from mlp_torch.recipe import Clouds, Columns, Reading, Recipe
from mlp_torch.settings import Settings

HELP = {field.name: field.metadata["help"] for field in fields(Recipe)}


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        self.exit(2, f"error: {message}\nSee `{self.prog.replace(' [options]', '')} --help`.\n")


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and the arguments of its module's `run`."""
    parser = Parser(prog="mlp-torch", description="Train multilayer perceptrons on a hand-derived backward pass.")
    commands = parser.add_subcommands(dest="command")
    makers = {
        "train": _train,
        "evaluate": _evaluate,
        "predict": _predict,
        "export": _export,
        "check": _check,
        "graph": _graph,
    }
    for name, make in makers.items():
        commands.add_subcommand(name, command := make(), help=command.description)
    commands.add_subcommand("plot", plot := Parser(description="Save a plot."), help=plot.description)
    _add_plots(plot)
    parsed = parser.parse_args(list(arguments) or ["--help"])
    command, options = parsed.command, parsed[parsed.command].as_dict()
    if command == "train":
        recipe = Recipe(**{name: options[name] for name in HELP if name in options})
        if options["resume"] and not options["out"]:
            raise ValueError("--resume needs --out, the folder of the run to continue")
        return command, {"recipe": recipe, "out": options["out"], "resume": options["resume"]}
    if command == "plot":
        options = {"kind": options["kind"], **options[options["kind"]]}
    if "data" in options:
        options["reading"] = Reading(**{declared.name: options.pop(declared.name) for declared in fields(Reading)})
    return command, options


def _add_options(parser: Parser, title: str, names: Iterable[str]) -> None:
    """Those fields of `Recipe`, as flags."""
    section, declared = parser.add_argument_group(title), {field.name: field for field in fields(Recipe)}
    for name in names:
        kind: Any = declared[name].type
        default = [] if declared[name].default is MISSING else declared[name].default
        if kind is bool:
            form: dict[str, Any] = {"action": "store_true"}
        elif get_origin(kind) is list:
            form = {"type": get_args(kind)[0], "nargs": "*"}
        else:
            form = {"type": kind | None if default is None else kind}
        section.add_argument("--" + name.replace("_", "-"), default=default, help=HELP[name], **form)


def _train() -> Parser:
    parser = Parser(description="Train a model and save it in a folder of its own.")
    parser.add_argument("data", nargs="?", type=str, default=SUPPRESS, help=HELP["data"])  # so that --config can set it
    parser.add_argument("--out", type=str | None, help="the run's folder; by default a new one under checkpoints/")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out from its last.ckpt")
    parser.add_argument("--config", action="config", help="a YAML file of options, such as a run's config.yaml")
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
    parser.add_argument("--out", type=str | None, help="the file to write; by default stdout")
    parser.add_argument("--proba", action="store_true", help="add each class's probability")
    parser.add_argument("--keep", type=str, nargs="+", default=[], help="a table's columns to copy beside them")
    return parser


def _export() -> Parser:
    parser = Parser(description="Write a saved model as ONNX or as a plain state_dict, to use without this package.")
    parser.add_argument("checkpoint", type=str, help="a run's model.ckpt")
    parser.add_argument("--out", type=str | None, help="an .onnx or a .pt file; by default beside the checkpoint")
    parser.add_argument("--format", choices=("onnx", "state_dict"), help="by default as --out ends, else onnx")
    parser.add_argument(
        "--dtype", type=str | None, help="of the graph's input: float32, or float64 where data needs it"
    )
    return parser


def _check() -> Parser:
    parser = _on_an_example("Compare hand-derived gradients with autograd's and with central differences.")
    parser.add_argument("--grads", type=str | None, help="your own gradients by parameter name: .json, .npz or .pt")
    parser.add_argument("--atol", type=float, default=0.0, help="how far those may be off: 0.005 for two decimals")
    parser.add_argument("--rounding", type=str | None, help="also show the error of float32, bfloat16 or float16")
    parser.add_argument("--json", action="store_true", help="print the report, and a small network's values, as JSON")
    return parser


def _graph() -> Parser:
    parser = _on_an_example("Draw one forward and backward pass, or a network's neurons.")
    parser.add_argument("--out", type=str, default="graph.svg", help="an .svg, or an .html page that steps through it")
    parser.add_argument("--view", type=str, default="graph", help="graph or neurons")
    parser.add_argument("--check", action="store_true", help="check the gradients, and mark each node")
    return parser


def _on_an_example(description: str) -> Parser:
    parser = Parser(description=description)
    parser.add_argument("checkpoint", nargs="?", type=str | None, help="a run's model.ckpt; by default a new network")
    parser.add_argument("data", nargs="?", type=str | None, help="the data to take the checkpoint's rows from")
    _add_options(parser, "reading", Reading.__annotations__)
    parser.add_argument("--sizes", type=int, nargs="+", help="input, hidden and output widths; by default 3 4 2")
    for name, kind in (("activation", str), ("loss", str), ("dropout", float)):
        parser.add_argument(f"--{name}", type=kind | None, help=HELP[name].partition(";")[0])
    parser.add_argument("--norm", type=str | None, help="batch or layer")
    parser.add_argument("--values", type=str | None, help="a file that sets x, y or parameters, by name")
    parser.add_argument(
        "--batch-size", type=int | None, help="by default 2, 4 with --norm, or with a checkpoint 32 rows or 4 clouds"
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the weights, the rows and the probes")
    parser.add_argument("--device", type=str, default="cpu", help=HELP["device"])
    return parser


def _add_plots(plot: Parser) -> None:
    kinds = {
        "losses": Parser(description="The five classification losses against the margin."),
        "activations": Parser(description="Each activation with its derivative."),
        "curves": Parser(description="A run's loss by epoch."),
        "boundary": _using_a_model("The decision boundary of a model with two features."),
        "confusion": _using_a_model("The confusion matrix, or for regression the predictions against the truth."),
        "cloud": _using_a_model("A point cloud, with the critical points that decide a PointNet's answer."),
    }
    kinds["cloud"].add_argument("--row", type=int, default=0, help="which cloud of the data, counting from 0")
    kinds["curves"].add_argument("run", type=str, help="the run's folder")
    commands = plot.add_subcommands(dest="kind")
    for name, parser in kinds.items():
        parser.add_argument("--out", type=str | None, help=f"a .png, .svg or .pdf file; by default {name}.png")
        commands.add_subcommand(name, parser, help=parser.description)


def _using_a_model(description: str) -> Parser:
    parser = Parser(description=description)
    parser.add_argument("checkpoint", type=str, help="a run's model.ckpt")
    parser.add_argument("data", type=str, help="a file, a folder of clouds, or a data set's name for its test split")
    _add_options(parser, "reading", Reading.__annotations__)
    return parser
