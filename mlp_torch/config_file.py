"""Options in a YAML file, such as a run's config.yaml. This file does not import torch.

Each value is read as the type of its option. YAML's own guesses would spoil a column's name such as 1e3 or no.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml

from mlp_torch.checks import one_of
from mlp_torch.recipe import Recipe

RECIPE_TYPES: dict[str, Any] = {declared.name: declared.type for declared in fields(Recipe)}
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def item_type(kind: Any) -> Any:
    """int for `int`, `int | None` and `list[int]`."""
    return (get_args(kind) or [kind])[0]


def read_options(path: Path, types: Mapping[str, Any] = RECIPE_TYPES) -> dict[str, Any]:
    """The options that the file sets. One whose value is an unquoted null is left to its default, which is None."""
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{str(path)!r} must hold one option on each line, such as epochs: 20")
    options: dict[str, Any] = {}
    for key, node in root.value:
        try:
            if (name := one_of("each option", key.value, types)) in options:
                raise ValueError(f"{name} is set twice; keep one")
            options[name] = _value(name, node, types[name])
        except ValueError as error:
            raise ValueError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return options


def options_text(recipe: Recipe) -> str:
    """Every option, with all text in quotes."""
    options = yaml.representer.SafeRepresenter(sort_keys=False).represent_data(asdict(recipe))
    for _, node in options.value:
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            item.style = '"' if item.tag.endswith(":str") else None
    return yaml.serialize(options, Dumper=yaml.SafeDumper, allow_unicode=True)


def _value(name: str, node: yaml.Node, kind: Any) -> Any:
    if isinstance(node, yaml.ScalarNode) and node.tag.endswith(":null") and node.value:
        return None
    if get_origin(kind) is list:
        return [_item(name, each, kind) for each in (node.value if isinstance(node, yaml.SequenceNode) else [node])]
    return _item(name, node, kind)


def _item(name: str, node: yaml.Node, kind: Any) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"{name} takes one value here; put text that holds brackets or a colon in quotes")
    if not node.value and not node.style:
        raise ValueError(f"{name} has no value; put text that starts with # in quotes, or write null for the default")
    try:
        return TRUTHS[node.value.lower()] if kind is bool else item_type(kind)(node.value)
    except (KeyError, ValueError):
        needed = {bool: "true or false", int: "a whole number", float: "a number"}[item_type(kind)]
        raise ValueError(f"{name} must be {needed}, got {node.value!r}") from None
