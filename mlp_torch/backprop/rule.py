"""What the backward pass needs to know about one kind of layer."""

from typing import Any, ClassVar

from torch import Tensor


class Rule:
    """A layer's forward and backward pass, written by hand. No method may change a tensor that it is given.

    A loss's rule has the same form: its `forward` takes the scores and the target, and returns one number.
    """

    forward_text = ""
    backward_text = ""
    capturable = False  # True promises that no method reads a tensor's value, so that a CUDA graph can hold them

    def forward(self, layer: Any, /, *inputs: Any, **unused: Any) -> tuple[Tensor, Any]:
        """The layer's output, and whatever the other two methods need of this pass."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(layer, x)")

    def backward(self, layer: Any, saved: Any, grad_output: Tensor, /) -> Tensor:
        """∂L/∂input, from ∂L/∂output."""
        raise NotImplementedError(f"{type(self).__name__} must define backward(layer, saved, grad_output)")

    def parameter_gradients(self, layer: Any, saved: Any, grad_output: Tensor, /) -> dict[str, Tensor]:
        """∂L/∂parameter for each of the layer's parameters, by its name in the layer."""
        return {}

    def text(self, layer: Any, /) -> tuple[str, str]:
        """The forward and the backward formula, in which ∂x stands for ∂L/∂x."""
        return self.forward_text, self.backward_text


class StockRule(Rule):
    """One of ours. Drawings rewrite its formulas in their own symbols: "a = …" names the output, "∂z = …" the input."""

    capturable = True
    parameter_text: ClassVar[dict[str, tuple[str, str]]] = {}  # each parameter's symbol, and its gradient's formula
