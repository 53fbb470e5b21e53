"""Recognises the networks that have a fast path: Linear layers, each followed by an activation and dropout at most."""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from mlp_torch import losses
from mlp_torch.activations import Activation, Identity, activation_of
from mlp_torch.backprop.layers import LAYER_RULES, ActivationRule
from mlp_torch.backprop.loss_rules import LOSS_RULES, LossRule
from mlp_torch.backprop.registry import Layer
from mlp_torch.engine.job import Job
from mlp_torch.engine.step import Chunk


@dataclass(frozen=True)
class Dense:
    """a = dropout(activation(x·Wᵀ + b)). `weight` and `bias` are the parameters' names."""

    weight: str
    bias: str | None
    inputs: int
    outputs: int
    activation: type[Activation] = Identity
    option: tuple[float, ...] = ()
    dropout: float = 0.0

    @property
    def plain(self) -> bool:
        return self.activation is Identity and not self.dropout

    def value(self, z: Tensor) -> Tensor:
        return self.activation.value(z, *self.option)

    def slope(self, z: Tensor) -> Tensor:
        return self.activation.backward(z, torch.ones_like(z), *self.option)


@dataclass(frozen=True)
class Stack:
    x: Tensor  # (rows, inputs)
    layers: tuple[Dense, ...]
    rule: LossRule
    formula: type[losses.Formula]

    def flops(self, rows: int) -> int:
        """Of one member's step: three products per layer, less the first layer's input gradient."""
        products = [2 * rows * layer.inputs * layer.outputs for layer in self.layers]
        return 3 * sum(products) - products[0]


class NotAStackError(Exception):
    """Says what keeps a model off the fast path."""


def as_stack(job: Job, layers: list[Layer], loss: Layer) -> Stack:
    """Describe the first member's network, whose layers these are."""
    for name, module, rule, _ in (*layers, loss):
        if rule is not LAYER_RULES.get(type(module), LOSS_RULES.get(type(module))):
            raise NotAStackError(f"{name!r} ({type(module).__name__}) has a rule of its own")
    x, layers = cast(Tensor, job.training.x[0]), list(layers)
    if isinstance(first := layers[0].module, nn.Flatten):
        x = first(x)
        del layers[0]
    if x.ndim != 2:
        raise NotAStackError("x is not one row of features per example")
    rule = LOSS_RULES[type(loss.module)]
    formula, last = rule.formula, layers[-1].module
    if isinstance(loss.module, nn.NLLLoss) and isinstance(last, nn.LogSoftmax) and last.dim in (1, -1):
        formula = losses.CrossEntropyLoss  # which is what the two are together
        del layers[-1]
    unused = {parameter: name for name, parameter in job.members.parameters(0).items()}
    dense: list[Dense] = []
    for name, module, layer_rule, _ in layers:
        if isinstance(module, nn.Linear):
            if any(parameter not in unused for parameter in module.parameters()):
                raise NotAStackError(f"{name!r} has a frozen or tied parameter")
            weight, bias = unused.pop(module.weight), unused.pop(module.bias, None)
            dense.append(Dense(weight, bias, module.in_features, module.out_features))
        elif isinstance(module, nn.Identity) or (isinstance(module, nn.Dropout) and not (module.p and module.training)):
            continue
        elif isinstance(layer_rule, ActivationRule) and dense and dense[-1].plain:
            activation, option = activation_of(module)
            dense[-1] = replace(dense[-1], activation=activation, option=option)
        elif isinstance(module, nn.Dropout) and module.p < 1 and dense and not dense[-1].dropout:
            dense[-1] = replace(dense[-1], dropout=module.p)
        else:
            raise NotAStackError(f"{name!r} ({type(module).__name__}) breaks the order Linear, activation, dropout")
    if unused:
        raise NotAStackError(f"parameter {next(iter(unused.values()))!r} belongs to no layer")
    return Stack(x, tuple(dense), rule, formula)


class ChunkLoss:
    """The part of the loss that need not be in the step, done for all of a chunk's steps at once.

    A step writes its `scores` and takes ∂L/∂scores = weights · backward(scores, targets).
    Each of the three is (steps, members, B, K). `by_class` stores them transposed, as softmax.py likes few classes.
    """

    def __init__(self, job: Job, stack: Stack, chunk: Chunk, by_class: bool = False) -> None:
        self.job, self.stack, self.chunk = job, stack, chunk
        (*turns, batch), outputs = chunk.rows.shape, stack.layers[-1].outputs
        self.scores, self.targets, self.weights = (
            stack.x.new_zeros(*turns, outputs, batch).mT if by_class else stack.x.new_zeros(*turns, batch, outputs)
            for _ in range(3)
        )

    def before(self) -> None:
        steps, members, _, outputs = self.scores.shape
        y = self.job.training.y.index_select(0, self.chunk.rows.view(-1))
        targets = self.stack.rule.targets(self.job.loss, self.scores.new_empty(len(y), outputs), y)
        self.targets.copy_(targets.dense.view(self.scores.shape))
        if targets.weight is None:
            self.weights.fill_(1)
        else:
            self.weights.copy_(targets.weight.expand(len(y), outputs).view(self.scores.shape))
        if self.job.loss.reduction == "mean":
            count = targets.divisor(steps * members)
            self.weights.div_(count.view(steps, members, 1, 1) if isinstance(count, Tensor) else count)

    def after(self) -> None:
        terms = self.stack.formula.value(self.scores, self.targets).mul_(self.weights)
        torch.sum(terms.sum((2, 3)), 0, out=self.chunk.loss)
