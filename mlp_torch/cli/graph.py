"""`mlp-torch graph`."""

import sys
from typing import Any

from mlp_torch.backprop import backpropagate
from mlp_torch.backprop.labels import check_labels
from mlp_torch.cli.example import build
from mlp_torch.ensemble import Ensemble
from mlp_torch.explain import check_gradients, draw
from mlp_torch.ownership import is_picture, require_replaceable
from mlp_torch.runtime import isolated, reseed
from mlp_torch.text import printable


def run(out: str, view: str, check: bool, force: bool, **source: Any) -> int:
    require_replaceable(out, is_picture, force, [source[name] for name in ("checkpoint", "data", "values")])
    case = build(**source)
    if isinstance(case.model, Ensemble):
        print(f"note: drawing the first of {len(case.model.members)} members", file=sys.stderr)
        case.model = case.model.members[0]
    if check:
        subject: Any = check_gradients(case.model, case.loss, case.arguments, case.y, seed=source["seed"])
    else:
        with isolated(case.x.device):
            reseed(case.x.device, source["seed"])
            subject = backpropagate(case.model, case.loss, case.arguments, case.y)
        check_labels(case.loss, subject.nodes[-1].inputs[0], case.y, case.y)
    draw(subject, view).save(out)
    print(printable(out))
    return 0 if not check or subject.ok else 1
