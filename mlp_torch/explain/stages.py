"""A tape as the stages of a drawing, with their formulas written in the names of the values that they really take."""

import re
from dataclasses import dataclass, field

from torch import Tensor, nn

from mlp_torch.backprop.layers import LinearRule
from mlp_torch.backprop.loss_rules import LossRule
from mlp_torch.backprop.rule import StockRule
from mlp_torch.backprop.tape import Node, Tape
from mlp_torch.losses import CrossEntropyLoss
from mlp_torch.masked import Masked
from mlp_torch.softmax import softmax

SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


@dataclass
class Operand:
    """A tensor that enters a stage from the side: a parameter, or the target."""

    symbol: str
    value: Tensor
    grad: Tensor | None = None
    formula: str = ""  # of its gradient
    key: str = ""  # its name in the layer


@dataclass
class Stage:
    place: str | None  # the node's name; None for the input
    title: str
    formula: str
    symbol: str  # of its output
    output: Tensor
    grad: Tensor | None  # of its output
    backward: str = ""  # the formula of its input's gradient
    operands: list[Operand] = field(default_factory=list)
    passes_input: bool = True  # whether the node's own input gradient comes out of this stage


def stages_of(tape: Tape) -> list[Stage]:
    stages, layer = [Stage(None, "input", "", "x", tape.nodes[0].inputs[0], tape.grad_input)], 0
    for node in tape.nodes:
        layer += type(node.module) is nn.Linear
        namer = _Namer(stages, str(layer).translate(SUBSCRIPTS) if layer else "")
        if node is tape.nodes[-1]:
            stages += _loss(node, namer)
        elif type(node.module) is nn.Linear:
            stages += _linear(node, namer)
        else:
            stages.append(_plain(node, namer))
    return stages


class _Namer:
    """Rewrites a rule's formulas, which use letters of their own, in the drawing's symbols."""

    def __init__(self, stages: list[Stage], index: str) -> None:
        self.taken, self.source, self.index = {stage.symbol for stage in stages}, stages[-1].symbol, index

    def fresh(self, letter: str) -> str:
        symbol = letter if letter == "L" else letter + self.index
        while symbol in self.taken:
            symbol += "′"
        self.taken.add(symbol)
        return symbol

    def rewrite(self, texts: tuple[str, ...], **more: str) -> tuple[str, ...]:
        """The output's symbol, then the texts: "a = …" names the output and "∂z = …" the input."""
        names = {texts[1][1]: self.source, texts[0][0]: self.fresh(texts[0][0]), **more}
        self.source = names[texts[0][0]]
        letters = re.compile(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])")
        return self.source, *(letters.sub(lambda found: names.get(found[0], found[0]), text) for text in texts)


def _plain(node: Node, namer: _Namer, letter: str = "h") -> Stage:
    texts: tuple[str, ...] = node.rule.text(node.module)
    ours = isinstance(node.rule, StockRule)
    named = {key: getattr(node.rule, "parameter_text", {}).get(key, (key, "")) for key in node.weights}
    texts += tuple(formula for _, formula in named.values())
    symbol, forward, backward, *formulas = namer.rewrite(texts) if ours else (namer.fresh(letter), *texts)
    operands = [
        Operand(named[key][0], value, node.grads.get(key), formula, key)
        for (key, value), formula in zip(node.weights.items(), formulas, strict=True)
    ]
    if isinstance(node.module, Masked):
        operands += [Operand("mask", mask) for mask in node.inputs[1:]]
    return Stage(
        node.name, type(node.module).__name__, forward, symbol, node.output, node.grad_output, backward, operands
    )


def _linear(node: Node, namer: _Namer) -> list[Stage]:
    """The weight product and the bias. Someone else's rule shows its numbers without our formulas for them."""
    bias, ours, stages = node.weights.get("bias"), type(node.rule) is LinearRule, []
    weight = node.weights["weight"]
    product = node.output if bias is None else nn.functional.linear(node.inputs[0].to(weight), weight)
    parts = [("weight product", "W", "weight", LinearRule.product_text, product)]
    if bias is not None:
        parts.append(("bias", "b", "bias", LinearRule.bias_text, node.output))
    for title, letter, key, texts, output in parts:
        name = letter + namer.index
        symbol, forward, *backward = namer.rewrite(texts, **{letter: name})
        to_input, to_operand = backward if ours else ("", "")
        operand = Operand(name, node.weights[key], node.grads.get(key), to_operand, key)
        stages.append(
            Stage(node.name, title, forward, symbol, output, node.grad_output, to_input, [operand], key == "weight")
        )
    return stages


def _loss(node: Node, namer: _Namer) -> list[Stage]:
    """Cross-entropy shows its softmax too, though backward the two are one step."""
    scores, rule, source = node.inputs[0], node.rule, namer.source
    loss = _plain(node, namer, "L")
    loss.operands.insert(0, Operand("y", node.inputs[1]))
    if not isinstance(rule, LossRule):
        return [loss]
    prepared, targets = rule.prepare(node.module, scores, node.inputs[1])

    def as_scores(tensor: Tensor) -> Tensor:
        return tensor.movedim(-1, rule.class_axis) if tensor.ndim > 2 else tensor

    loss.operands[0].value = as_scores(targets.dense)  # as the formulas take it: one-hot, or ±1
    divisor = float(targets.divisor()) if node.module.reduction == "mean" else 1
    weighted = ", weighted" if any(True for _ in node.module.buffers()) else ""
    loss.formula, loss.backward = (_reduced(text, divisor) + weighted for text in (loss.formula, loss.backward))
    if rule.formula is not CrossEntropyLoss:
        return [loss]
    p = "p" if "p" not in namer.taken else namer.fresh("p")
    forward, backward = (text.replace(f"softmax({source})", p) for text in (loss.formula, loss.backward))
    loss.formula, loss.backward = forward, ""
    return [
        Stage(node.name, "softmax", f"{p} = softmax({source})", p, as_scores(softmax(prepared)), None, backward),
        loss,
    ]


def _reduced(formula: str, divisor: float) -> str:
    """One term's formula, or its gradient's, as that of the whole batch.

    >>> _reduced("L = (s − y)²", 6), _reduced("∂s = p − y", 2)
    ('L = Σ[(s − y)²] / 6', '∂s = (p − y) / 2')
    """
    name, _, term = formula.partition(" = ")
    if name == "L" and "Σ" not in term:
        term = f"Σ[{term}]"
    elif name != "L" and divisor != 1:
        term = f"({term})"
    return f"{name} = {term}" + (f" / {divisor:g}" if divisor != 1 else "")
