"""What a check differentiates: one node, or the whole pass, as a function of named tensors."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from mlp_torch.backprop.registry import Layer
from mlp_torch.backprop.tape import Node, Tape, backward, forward
from mlp_torch.explain.calls import Call, copied

Point = dict[str, Tensor]  # a value for each tensor; keys in brackets cannot be a parameter's name
VALUE, INPUT = "(value)", "(input)"


class Subject:
    """The function is Σ incoming · output, so its gradient is what a backward pass makes of `incoming`."""

    point: Point  # the real pass
    parameters: dict[str, Tensor]
    incoming: Tensor
    has_rule: bool
    batch: int

    def output(self, point: Point) -> Tensor:
        """By the real modules."""
        raise NotImplementedError

    def manual(self, point: Point, incoming: Tensor) -> dict[str, Any]:
        """By the rules: VALUE and each gradient, or in its place whatever the rule returned or raised."""
        raise NotImplementedError

    def sizes(self, point: Point) -> Point:
        """The numbers that a change to `point` is added to, which decide the size of a step and of its rounding."""
        return point

    def autograd(self, point: Point, incoming: Tensor) -> tuple[Tensor, Point]:
        leaves = {key: self.parameters.get(key, value.detach()).requires_grad_() for key, value in point.items()}
        with torch.enable_grad():
            output = self.output({key: point[key] if key in self.parameters else leaves[key] for key in point})
        if not output.requires_grad:
            return output, {key: torch.zeros_like(value) for key, value in point.items()}
        grads = torch.autograd.grad(output, list(leaves.values()), incoming.clone(), materialize_grads=True)
        return output.detach(), {key: grad.detach().to_dense() for key, grad in zip(leaves, grads, strict=True)}

    def load(self, point: Point) -> None:
        for name, parameter in self.parameters.items():
            parameter.data = point[name]


class NodeSubject(Subject):
    """One node alone, with a random incoming gradient, so that nothing around it can cause or hide a fault."""

    def __init__(self, call: Call, generator: torch.Generator, is_loss: bool) -> None:
        self.call, self.has_rule = call, call.has_rule and not call.kwargs
        self.leaves, self.structure = tree_flatten(call.args)
        inputs = [n for n, leaf in enumerate(self.leaves) if _is_real(leaf)]
        if call.has_rule or is_loss:  # a rule's further arguments, like a loss's target, are constants
            inputs = [n for n in inputs if n < len(tree_leaves(call.args[0]))]
        self.inputs = {INPUT if n == inputs[0] else f"(input {n + 1})": n for n in inputs}
        self.parameters = {name: p for name, p in call.module.named_parameters() if p.requires_grad}
        self.point = {key: self.leaves[n] for key, n in self.inputs.items()} | _values(self.parameters)
        self.batch = _rows(self.leaves)
        output = self.output(self.point)
        size = torch.rand(output.shape, generator=generator) + 0.5  # never near 0, which would hide an element
        self.incoming = (size * (2 * torch.randint(2, output.shape, generator=generator) - 1)).to(output)

    def output(self, point: Point) -> Tensor:
        self.load(point)
        result = self.call.real(self._args(point))
        if _is_real(result):
            return result
        parts = [leaf.flatten() for leaf in tree_leaves(result) if _is_real(leaf)]
        return torch.cat([torch.zeros(0, device=self.call.device), *parts])

    def manual(self, point: Point, incoming: Tensor) -> dict[str, Any]:
        self.load(copied(point))
        self.call.start()
        rule, layer = self.call.rule, self.call.module
        try:
            value, saved = rule.forward(layer, *copied(self._args(point)))
        except Exception as error:
            return dict.fromkeys([VALUE, *point], error)
        found = {VALUE: copied(value)}
        if self.parameters:
            grads = _attempt(lambda: dict(rule.parameter_gradients(layer, saved, incoming.clone())))
            found |= {name: grads.get(name) if isinstance(grads, dict) else grads for name in self.parameters}
        if INPUT in point:
            found[INPUT] = _attempt(lambda: rule.backward(layer, saved, incoming.clone()))
        return found

    def has_custom_backward(self) -> bool:
        """Whether an `autograd.Function` takes part."""
        with torch.enable_grad():
            output = self.output({key: value.detach().requires_grad_() for key, value in self.point.items()})
        pending, seen = [output.grad_fn], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
        return any(isinstance(node, BackwardCFunction) for node in seen)

    def _args(self, point: Point) -> tuple[Any, ...]:
        moved = {n: point[key] for key, n in self.inputs.items()}
        return tree_unflatten([moved.get(n, leaf) for n, leaf in enumerate(self.leaves)], self.structure)


class WholeSubject(Subject):
    """The loss as a function of the input, the parameters, and a shift, at first 0, of each intermediate value."""

    def __init__(self, chain: list[Call], parameters: dict[str, Tensor]) -> None:
        self.chain, self.parameters = chain, parameters
        self.has_rule = all(call.has_rule for call in chain)
        self.x, self.y = chain[0].args, chain[-1].args[-1]
        self.batch = _rows(self.x)
        self.outputs = {output_key(call): after.args[0] for call, after in pairwise(chain) if _is_real(after.args[0])}
        self.point = {key: torch.zeros_like(value) for key, value in self.outputs.items()} | _values(parameters)
        if _is_real(self.x[0]):
            self.point[INPUT] = self.x[0]
        if not self.point:
            raise ValueError("there is nothing to differentiate: no trainable parameter, and no input of floats")
        self.incoming = torch.ones((), dtype=next(iter(self.point.values())).dtype, device=self.y.device)

    def sizes(self, point: Point) -> Point:
        return point | self.outputs

    def output(self, point: Point) -> Tensor:
        return self._through(point, Call.real)

    def manual(self, point: Point, incoming: Tensor) -> dict[str, Any]:
        try:
            nodes, total = self.nodes(point, incoming)
        except Exception as error:
            return dict.fromkeys([VALUE, *point], error)
        found = {output_key(call): node.grad_output for call, node in zip(self.chain, nodes, strict=True)}
        found |= {
            name: total.get(parameter, torch.zeros_like(parameter)) for name, parameter in self.parameters.items()
        }
        return found | {VALUE: nodes[-1].output, INPUT: nodes[0].grad_input}

    def nodes(self, point: Point, incoming: Tensor) -> tuple[list[Node], dict[Tensor, Tensor]]:
        """The pass by the rules, through the same loop as `backpropagate`."""
        nodes: list[Node] = []

        def step(call: Call, args: tuple[Any, ...]) -> Tensor:
            call.start()
            nodes.extend(forward([Layer(call.place, call.module, call.rule)], args))
            return nodes[-1].output

        self._through(copied(point), step)
        return nodes, backward(nodes, incoming.to(nodes[-1].output), to_input=INPUT in point)

    def tape(self, loss: Tensor, grads: Point) -> Tape:
        """The real pass by the rules, or where they cannot make one, from autograd's `loss` and `grads`."""
        try:
            nodes, total = self.nodes(self.point, self.incoming)
        except Exception:
            nodes, total, key = [], {p: grads[name] for name, p in self.parameters.items()}, INPUT
            for call, output in zip(self.chain, [*(call.args[0] for call in self.chain[1:]), loss], strict=True):
                own = {name: total[p] for name, p in call.module.named_parameters() if p in total}
                grad_input, grad_output = grads.get(key), grads.get(key := output_key(call), self.incoming)
                nodes.append(
                    Node(call.place, call.module, call.rule, call.args, output, None, {}, grad_output, grad_input, own)
                )
        self.load(self.point)
        return Tape.of(nodes, total, self.parameters.items())

    def _through(self, point: Point, step: Callable[[Call, tuple[Any, ...]], Any]) -> Tensor:
        self.load(point)
        x = point.get(INPUT, self.x[0])
        for call in self.chain[:-1]:
            output, shift = step(call, (x, *call.args[1:])), point.get(output_key(call))
            x = output if shift is None else output + shift
        return step(self.chain[-1], (x, self.y))


def output_key(call: Call) -> str:
    return f"(output of {call.place or 'the model'})"


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _values(parameters: dict[str, Tensor]) -> Point:
    return {name: parameter.detach() for name, parameter in parameters.items()}


def _rows(inputs: Any) -> int:
    return len(inputs[0]) if inputs and isinstance(inputs[0], Tensor) and inputs[0].ndim else 1


def _attempt(compute: Callable[[], Any]) -> Any:
    try:
        return compute()
    except Exception as error:  # a fault in a user's rule is a finding, not a crash
        return error
