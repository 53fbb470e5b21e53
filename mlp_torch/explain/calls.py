"""Finds the nodes of one pass: every use of a layer, with a copy of the input that it really got."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from mlp_torch.backprop.layers import DropoutRule
from mlp_torch.backprop.registry import NO_RULE, Layer, Rules, layers_of
from mlp_torch.backprop.rule import Rule
from mlp_torch.runtime import reseed

MOST_USES = 3  # of one submodule inside a module without a rule, which may call it in a long loop


@dataclass
class Call:
    """One use of a module. Every run of it starts from the same random state and buffers, so dropout keeps its mask."""

    place: str  # where it is used; a module that is used twice has two places and one name
    module: nn.Module
    rule: Rule
    extras: bool  # whether it is given the model's further arguments
    seed: int
    device: torch.device
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    inner: list["Call"] = field(default_factory=list)  # the submodules that a module without a rule called
    mask: Tensor | None = None
    wide: bool = True  # whether to keep a module without a rule from leaving float64

    def __post_init__(self) -> None:
        self.buffers = [
            (owner, name, buffer.clone())
            for owner in self.module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        ]

    @property
    def has_rule(self) -> bool:
        return self.rule is not NO_RULE

    def start(self) -> None:
        reseed(self.device, self.seed, self.place)
        for owner, name, buffer in self.buffers:
            setattr(owner, name, buffer.clone())

    def real(self, args: tuple[Any, ...]) -> Any:
        """The module's own forward, on copies, as it may work in place."""
        if self.mask is not None:
            return args[0] * self.mask
        self.start()
        with _InFloat64() if self.wide and not self.has_rule else nullcontext():
            return self.module(*copied(args), **copied(self.kwargs))

    def adopt_the_rules_mask(self) -> None:
        """A user's dropout rule may draw its mask in its own way. If that is a proper mask, the layer takes it too."""
        layer = self.module
        if type(layer) is nn.Dropout and layer.training and 0 < layer.p < 1 and type(self.rule) is not DropoutRule:
            self.start()
            try:
                mask = self.rule.forward(layer, torch.ones_like(self.args[0]))[0]
                kept = torch.isclose(mask, torch.full_like(self.args[0], 1 / (1 - layer.p)))
            except Exception:  # the rule's own rows will report it
                return
            spread = (layer.p * (1 - layer.p) / mask.numel()) ** 0.5
            if (kept | (mask == 0)).all() and abs(kept.double().mean() - (1 - layer.p)) < 6 * spread:
                self.mask = kept.to(mask.dtype) / (1 - layer.p)


def copied(values: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, values)


@torch.no_grad()
def chain_of(
    model: nn.Module, loss: nn.Module, x: tuple[Tensor, ...], y: Tensor, rules: Rules | None, seed: int
) -> list[Call]:
    """The calls that follow one another from x to the loss. The loss's call has its input, but has not been run."""
    layers = [*layers_of(model, rules, strict=False), *layers_of(loss, rules, "loss", strict=False)]
    wide = all(p.dtype == torch.float64 for p in (*model.parameters(), *x) if p.is_floating_point())
    chain = [Call(*layer, seed, y.device, wide=wide) for layer in layers]
    for call in chain[:-1]:
        call.args = x if call.extras else x[:1]
        call.adopt_the_rules_mask()
        try:
            x = (call.real(call.args), *x[1:])
        except (RuntimeError, IndexError, TypeError) as error:
            where = f"layer {call.place!r}" if call.place else "the model"
            shapes = ", ".join(str(tuple(value.shape)) for value in call.args if isinstance(value, Tensor))
            raise ValueError(
                f"{where} ({type(call.module).__name__}) cannot take an input of {shapes}: {error}"
            ) from error
    chain[-1].args = (x[0], y)
    return chain


@torch.no_grad()
def find_inner_calls(outer: Call, rules: Rules | None) -> None:
    """Watch a module without a rule run, so that a fault inside it can be pinned on a submodule."""
    stack, uses = [outer], Counter[nn.Module]()

    def enter(layer: Layer, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(*layer, outer.seed, outer.device, copied(args), copied(kwargs))
        uses[module] += 1
        if uses[module] <= MOST_USES and not stack[-1].has_rule:
            stack[-1].inner.append(call)
        stack.append(call)

    def leave(*_: Any) -> None:
        stack.pop()

    below = [
        (name, module) for name, module in outer.module.named_modules(prefix=outer.place) if module is not outer.module
    ]
    layers = [layer for name, m in below for layer in layers_of(m, rules, name, strict=False) if layer.module is m]
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.module.register_forward_pre_hook(partial(enter, layer), with_kwargs=True, prepend=True)
            )
            hooks.enter_context(layer.module.register_forward_hook(leave))
        outer.real(outer.args)


class _InFloat64(TorchFunctionMode):
    """Turns casts and constants in lower precision into float64, whose rounding differences could not see through."""

    NARROW = (torch.float32, torch.float16, torch.bfloat16)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        args, kwargs = tree_map(self._widened, (args, kwargs or {}), is_leaf=lambda value: type(value) is torch.Size)
        return func(*args, **kwargs)

    def _widened(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in self.NARROW:
            return value.double()
        return torch.float64 if isinstance(value, torch.dtype) and value in self.NARROW else value
