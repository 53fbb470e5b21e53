"""Finds the rule of every layer in a model, or says which layer has none. Nothing is ever approximated."""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from mlp_torch.backprop.layers import LAYER_RULES
from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.backprop.rule import Rule
from mlp_torch.masked import Masked, MaskedSequential

Rules = Mapping[type[nn.Module], Rule | type[Rule]]

RULES: dict[type[nn.Module], Rule] = {**LAYER_RULES, **LOSS_RULES}

NO_RULE = Rule()

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_hooks_of, _global_hooks_of = attrgetter(*_HOOKS), attrgetter(*(f"_global{hooks}" for hooks in _HOOKS))


class NoRuleError(ValueError):
    """The hand-derived backward pass does not cover a part of the model. `reason` says which."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}; {remedy}" if remedy else reason)
        self.reason = reason


class Layer(NamedTuple):
    name: str
    module: nn.Module
    rule: Rule
    extras: bool = True  # whether it is given the model's further arguments, such as a mask, or a loss's target


def register_rule(layer_type: type[nn.Module], rule: Rule | type[Rule]) -> None:
    """Use `rule` from now on for every layer or loss of exactly this type."""
    RULES.update(_checked({layer_type: rule}))


def layers_of(model: nn.Module, rules: Rules | None = None, name: str = "", strict: bool = True) -> list[Layer]:
    """The layers in the order they run, each with its rule. `rules` adds to or replaces the registered ones.

    Unless `strict`, a module that the rules do not cover is listed whole, with `NO_RULE`.
    """
    if any(_global_hooks_of(nn.modules.module)):
        raise NoRuleError("a hook is registered for all modules, and the rules would skip it", "remove it first")
    return list(_walk(model, name, RULES | _checked(rules) if rules else RULES, strict))


def refuse_gradient_hooks(model: nn.Module) -> None:
    """Hooks on a parameter are run by autograd alone."""
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or getattr(parameter, "_post_accumulate_grad_hooks", None):
            raise NoRuleError(f"parameter {name!r} has a gradient hook, which only autograd runs", "remove it first")


def _walk(
    module: nn.Module, name: str, rules: Mapping[type[nn.Module], Rule], strict: bool, extras: bool = True
) -> Iterator[Layer]:
    kind = type(module)
    altered = any(_hooks_of(module)) or "forward" in vars(module)
    if kind in rules and not altered:
        yield Layer(name, module, rules[kind], extras)
    elif kind.forward in (nn.Sequential.forward, MaskedSequential.forward) and not altered:
        children: Mapping[str, Any] = module._modules
        for place, (key, child) in enumerate(children.items()):
            given = place == 0 if kind.forward is nn.Sequential.forward else isinstance(child, Masked)
            yield from _walk(child, f"{name}.{key}" if name else key, rules, strict, extras and given)
    elif not strict:
        yield Layer(name, module, NO_RULE, extras)
    elif altered:
        reason = f"{_label(name, kind)} has a hook or a replaced forward, which its rule would skip"
        raise NoRuleError(reason, "remove it, or use autograd")
    else:
        parent = next((base.__name__ for base in kind.__mro__ if base in rules), None)
        why = f" (it may differ from {parent}, so that rule is not used)" if parent else ""
        raise NoRuleError(f"{_label(name, kind)} has no rule{why}", "write one with register_rule, or use autograd")


def _label(name: str, kind: type) -> str:
    return f"{name!r} ({kind.__name__})" if name else f"the model ({kind.__name__})"


def _checked(rules: Rules) -> dict[type[nn.Module], Rule]:
    built = {kind: rule() if isinstance(rule, type) else rule for kind, rule in rules.items()}
    for kind, rule in built.items():
        if not (isinstance(kind, type) and issubclass(kind, nn.Module) and isinstance(rule, Rule)):
            raise ValueError(f"a rule is given as an nn.Module class and a Rule, got {kind!r} and {rule!r}")
    return built
