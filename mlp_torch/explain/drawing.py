"""`draw`: a tape, a report or a network as a picture."""

import os
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from mlp_torch.backprop.function import ManualBackward
from mlp_torch.backprop.registry import layers_of
from mlp_torch.backprop.tape import Tape
from mlp_torch.checkpoint import replacing
from mlp_torch.checks import one_of
from mlp_torch.explain.graph import graph_svg
from mlp_torch.explain.neurons import neurons_svg
from mlp_torch.explain.report import Report
from mlp_torch.explain.stages import stages_of


@dataclass(repr=False)
class Drawing:
    """Shows itself in a notebook."""

    svg: str

    @property
    def html(self) -> str:
        """One self-contained page that steps through the forward and then the backward pass."""
        return Path(__file__).with_name("page.html").read_text(encoding="utf-8").replace("<!-- drawing -->", self.svg)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As an .svg or an .html file."""
        kind = Path(path).suffix.lower()
        if kind not in (".svg", ".html"):
            raise ValueError(f"a drawing is saved as .svg or .html, got {str(path)!r}")
        with replacing(path, "w", encoding="utf-8") as file:
            file.write(self.svg if kind == ".svg" else self.html)

    def _repr_svg_(self) -> str:
        return self.svg


def draw(subject: Tape | Report | nn.Module, view: str | None = None) -> Drawing:
    """The "graph" of a tape's pass, with pass or fail on its nodes if it is a report's, or the network's "neurons".

    A bare module has only the second view.

    >>> from mlp_torch import MLP
    >>> "20 weights + 6 biases" in draw(MLP([3, 4, 2])).svg
    True
    """
    view = view and one_of("view", view, ("graph", "neurons"))
    if isinstance(subject, nn.Module) and view != "graph":
        model = subject.wrapped if isinstance(subject, ManualBackward) else subject
        layers = [layer.module for layer in layers_of(model, strict=False)]
        _require_chain(layers)
        return Drawing(neurons_svg([(layer.weight, layer.bias) for layer in layers if type(layer) is nn.Linear]))
    if not isinstance(subject, Tape | Report):
        raise ValueError(
            f"a graph is drawn from backpropagate's or check_gradients' result, got {type(subject).__name__}"
        )
    tape, rows = (subject.tape, subject.rows) if isinstance(subject, Report) else (subject, [])
    if tape is None:
        raise ValueError("autograd's backward pass raised, so there is no pass to draw; print the report to see where")
    if view == "neurons":
        _require_chain([node.module for node in tape.nodes[:-1]])
        weights = [node.weights for node in tape.nodes if type(node.module) is nn.Linear]
        return Drawing(neurons_svg([(layer["weight"], layer.get("bias")) for layer in weights]))
    return Drawing(graph_svg(stages_of(tape), rows))


def _require_chain(layers: list[nn.Module]) -> None:
    """The neuron view joins each Linear layer to the next, which is true only if nothing else mixes the values."""
    for layer in layers:
        stock = type(layer).__module__.startswith("torch.nn.") and not list(layer.children())
        neuron_by_neuron = stock and all(p.ndim < 2 for p in layer.parameters()) and "Pool" not in type(layer).__name__
        if "forward" in vars(layer) or not (type(layer) is nn.Linear or neuron_by_neuron):
            raise ValueError(
                f"the neuron view shows a chain of Linear layers and activations, as in an nn.Sequential, and cannot "
                f"know how the forward of {type(layer).__name__} joins them; draw the graph of check_gradients' report"
            )
