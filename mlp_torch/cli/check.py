"""`mlp-torch check`."""

from json import dumps
from typing import Any

from mlp_torch.cli.example import build, read_named
from mlp_torch.explain import check_gradients
from mlp_torch.mlp import count_parameters

MOST_LISTED = 1000  # parameters


def run(grads: str | None, atol: float, rounding: str | None, json: bool, **source: Any) -> int:
    if atol and not grads:
        raise ValueError("--atol says how far your own gradients may be off; pass those with --grads, or drop it")
    answers, case = read_named(grads) if grads else None, build(**source)
    report = check_gradients(
        case.model, case.loss, case.arguments, case.y, grads=answers, atol=atol, rounding=rounding, seed=source["seed"]
    )
    values = {"values": case.values()} if json and count_parameters(case.model).total <= MOST_LISTED else {}
    print(dumps(report.to_dict() | values) if json else report)
    return 0 if report.ok else 1
