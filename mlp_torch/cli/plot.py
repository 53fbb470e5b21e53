"""`mlp-torch plot`."""

from mlp_torch.explain import figures, plots
from mlp_torch.ownership import is_picture, require_replaceable
from mlp_torch.predictor import load
from mlp_torch.recipe import Reading
from mlp_torch.text import printable


def run(
    kind: str,
    out: str | None,
    force: bool,
    run: str = "",
    checkpoint: str = "",
    data: str = "",
    reading: Reading | None = None,
    row: int = 0,
) -> int:
    out = out or f"{kind}.png"
    require_replaceable(out, is_picture, force, [checkpoint, data, run])
    if kind == "activations":
        figures.activations(out)
    elif kind == "cloud":
        figures.cloud(out, load(checkpoint), data, reading or Reading(), row)
    else:
        with figures.picture(out) as (ax,):
            if kind == "losses":
                plots.losses(ax)
            elif kind == "curves":
                plots.curves(run, ax)
            else:
                predictor = load(checkpoint)
                examples = predictor.read(data, reading or Reading())
                if kind == "boundary":
                    plots.boundary(predictor, examples.x[:], figures.truth_of(predictor, examples), ax)
                else:
                    figures.answers(predictor, examples, ax)
    print(printable(out))
    return 0
