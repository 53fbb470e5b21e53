"""Checks on option values. Each error says what was needed and what arrived."""

import math
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from numbers import Integral, Real
from types import UnionType
from typing import Any, get_args, get_origin


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """The choice that `value` spells, whatever its case and whether it has hyphens or underscores.

    >>> one_of("activation", "Leaky-ReLU", ["relu", "leaky_relu"])
    'leaky_relu'
    """
    spelled = str(value).lower().replace("-", "_")
    for choice in choices:
        if choice.replace("-", "_") == spelled:
            return choice
    near = get_close_matches(spelled, choices, n=1)
    hint = f"; did you mean {near[0]!r}?" if near else ""
    raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}{hint}")


def whole(name: str, value: object, least: int = 1) -> int:
    """`value` as a plain int of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def number(name: str, value: object, below: float = math.inf, zero: bool = True) -> float:
    """`value` as a plain float from 0 (itself allowed if `zero`) up to but not including `below`."""
    if isinstance(value, Real) and 0 <= float(value) < below and (zero or value != 0):
        return float(value)
    lower = "of at least 0" if zero else "above 0"
    upper = f" and below {below:g}" if below < math.inf else ""
    raise ValueError(f"{name} must be a finite number {lower}{upper}, got {value!r}")


def conforms(value: Any, kind: Any) -> bool:
    """Whether `value` is as that annotation says, down to a dataclass's fields and a list's items.

    >>> conforms(["a"], list[str] | None), conforms([None], list[str])
    (True, False)
    """
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(conforms(value, each) for each in inner)
    if origin in (list, dict):
        return isinstance(value, origin) and all(
            conforms(v, inner[-1]) for v in (value.values() if origin is dict else value)
        )
    if kind is Any or not isinstance(value, kind):
        return kind is Any
    return not is_dataclass(value) or all(conforms(getattr(value, each.name), each.type) for each in fields(value))
