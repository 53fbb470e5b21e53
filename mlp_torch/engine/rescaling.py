"""Lets `fit` train on numbers that are far from unit scale, such as house prices.

Where it can, training runs in standardised units, which units.py then folds into the model's first and last Linear
layer. Where it cannot, a model that has learned nothing is refused.
"""

import copy
import warnings
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from mlp_torch import losses
from mlp_torch.data.disk import Stored, blocks, gathered, stored_arguments
from mlp_torch.data.outliers import FAR_TARGET, far_targets, limits_of, sample_of
from mlp_torch.data.scaling import Scaler
from mlp_torch.data.tensors import as_tensor
from mlp_torch.engine.edges import Edge, edges_of
from mlp_torch.engine.job import Job
from mlp_torch.engine.rows import Batch, Rows
from mlp_torch.engine.units import Rescaling, Units
from mlp_torch.runtime import evaluating, isolated, rows_at_once
from mlp_torch.text import number_text

LARGE, SMALL, OFFSET = 20.0, 0.02, 30.0  # a column's root mean square; its spread; its mean over its spread
# The losses whose best answer moves with the target, and the power of the target's unit that each is measured in.
POWERS = {losses.MSELoss: 2, nn.MSELoss: 2, nn.L1Loss: 1}
AS_THEY_ARE = "or pass scale=False to train on the numbers as they are"


def rescale(job: Job, x: Any, y: Any, validation: Any, allowed: bool) -> str | None:
    """Put the job into standardised units where that is needed, possible and `allowed`.

    Returns the name of a column that is far from unit scale and had to stay so, if there is one.
    """
    rows, inputs = job.training.index[0].cpu(), stored_arguments("x", x)
    few, _ = job.training.take(job.training.index[0, :3])
    far = {
        n: found
        for n, value in enumerate(inputs)
        if few[n].is_floating_point() and (found := _far_column(value, rows, "x" if len(inputs) == 1 else f"x[{n}]"))
    }
    target, regression = as_tensor("y", y), type(job.loss) in POWERS
    if regression:
        _require_no_wild_target(target)
    far_target = _far_column(target, rows, "y") if target.is_floating_point() or regression else None
    if allowed and (far or far_target):
        network = job.model_of(job.members.networks[0])
        first, last = edges_of(network, few)
        units = {n: _units(network, first[n], inputs[n], rows, of_input=True) for n in far}
        scaled = _units(network, last, target, rows, of_input=False) if far_target and regression else None
        rescaling = Rescaling({n: each for n, each in units.items() if each}, scaled)
        if scaled and scaled.scaler.width == 1:
            rescaling.loss_factor = float(scaled.scaler.scale) ** POWERS[type(job.loss)]
        if rescaling.inputs or scaled:
            _apply(job, rescaling, (x, y), validation)
        far = {n: name for n, name in far.items() if not (n in rescaling.inputs and _is_centred(rescaling.inputs[n]))}
        far_target = None if scaled and _is_centred(scaled) else far_target
    return next(iter(far.values()), far_target)


def _far_column(x: Stored, rows: Tensor, name: str) -> str | None:
    """The column that is farthest from unit scale, in words, if any is far."""
    sample = sample_of(x, rows).cpu().nan_to_num(0.0, 0.0, 0.0)  # padding may hold anything
    mean, spread = sample.mean(0), sample.std(0, correction=0)
    farness, fineness = torch.hypot(mean, spread) / LARGE, (SMALL / spread).maximum(mean.abs() / spread / OFFSET)
    if (fineness > 1).any():
        farness = farness.maximum(torch.where(_varies(sample), fineness, 0))
    column = int(farness.argmax())
    if farness[column] > 1:
        return f"column {column} of {name}, with a mean of {mean[column]:.4g} and a spread of {spread[column]:.4g},"
    if not isinstance(x, Tensor) or not x.is_floating_point() or not torch.stack(x.aminmax()).abs().max() > 2 * LARGE:
        return None
    if (limits := limits_of(x.cpu())) is None:
        return None
    return f"column {int(limits[1].argmin())} of {name}, which has a value far from all its others,"


def _varies(sample: Tensor) -> Tensor:
    """Which columns are neither constant, to rounding, nor nearly always one value, like a pixel at an image's edge."""
    mean, spread = sample.mean(0).abs(), sample.std(0, correction=0)
    rounding = (spread <= 1e-10 * spread.max().clamp(max=1)) | ((mean <= LARGE) & (spread <= 1e-5 * mean))
    return ~rounding & ((sample == sample.median(0).values).double().mean(0) <= 0.9)


def _require_no_wild_target(y: Tensor) -> None:
    for column in y.reshape(len(y), -1).T[:64].cpu().double().numpy():
        if far := far_targets(column):
            raise ValueError(
                f"y holds {number_text(far[0])} in row {int((column == far[0]).argmax())}, over {FAR_TARGET} times as "
                f"far from its median as its 99th percentile is; mend it or leave that row out, {AS_THEY_ARE}"
            )


def _units(network: nn.Module, edge: Edge | None, x: Stored, rows: Tensor, of_input: bool) -> Units | None:
    if edge is None:
        return None
    weight, name = network.get_parameter(edge.weight), "x" if of_input else "y"
    if isinstance(x, Tensor) and (x := x.cpu()).shape[1:].numel() != weight.shape[of_input]:
        x = x[rows].reshape(-1, weight.shape[of_input])  # the Linear takes each point, or each moment, by itself
        rows = torch.arange(len(x))
    if x.shape[1:].numel() != weight.shape[of_input]:
        return None
    scaler, sample = Scaler.fit(x, rows, together=of_input and x.dtype == torch.uint8), sample_of(x, rows)
    if of_input and x.dtype != torch.uint8:  # a rare value must not become a huge one
        extent = (sample if scaler.limits is None else sample.clamp(*scaler.limits)).abs().amax(0).clamp(min=1)
        scaler.scale = torch.where(_varies(sample), scaler.scale, scaler.scale.maximum(extent))
    if not (edge.bias or (of_input and edge.running_mean)):  # nothing could take up a shift
        scaler.mean, scaler.scale = torch.zeros_like(scaler.mean), torch.hypot(scaler.mean, scaler.scale)
    blur = scaler.mean.abs() / scaler.scale * torch.finfo(weight.dtype).eps * _varies(sample)
    if blur[n := int(blur.argmax())] > 0.05:
        raise ValueError(
            f"column {n} of {name} varies by {scaler.scale[n]:.3g} round {scaler.mean[n]:.10g}, "
            f"which is too fine for a model in {weight.dtype}; subtract its mean, or call model.double()"
        )
    if scaler.limits is not None:
        warnings.warn(
            f"column {int(scaler.limits[1].argmin())} of {name} has a value far from all its others, so training takes "
            f"it for a less extreme one; mend it, {AS_THEY_ARE}",
            stacklevel=5,
        )
    return Units(edge, scaler)


def _is_centred(units: Units) -> bool:
    return bool(units.scaler.mean.any())


def _apply(job: Job, rescaling: Rescaling, data: tuple[Any, Any], validation: Any) -> None:
    given = isinstance(validation, tuple | list)
    _standardise([job.training, *([] if given else job.validation)], rescaling, job.dtype, *data)
    if given:
        _standardise(job.validation[:1], rescaling, job.dtype, *validation)  # which all members share
    job.rescaling = rescaling
    _start_from_best_reading(job, rescaling)
    job.members.keep(torch.ones(job.settings.members, dtype=torch.bool, device=job.device))


def _standardise(parts: list[Rows], rescaling: Rescaling, dtype: torch.dtype, x: Any, y: Any) -> None:
    """From the numbers as they were given, which may have had more digits than the model's dtype."""
    first, raw = parts[0], stored_arguments("x", x)
    inputs, target, deliver = list(first.x), first.y, first.deliver
    for n, units in () if deliver else rescaling.inputs.items():
        inputs[n] = gathered(map(units, blocks(raw[n])), torch.empty_like(inputs[n]))  # type: ignore[arg-type]
    if rescaling.target:
        target = rescaling.target(as_tensor("y", y)).to(target.device, dtype).view(target.shape)

    def standardised(batch: Batch) -> Batch:
        assert deliver
        return deliver((tuple(rescaling.inputs.get(n, lambda v: v)(v) for n, v in enumerate(batch[0])), batch[1]))

    for rows in parts:
        rows.x, rows.y, rows.deliver = tuple(inputs), target, deliver and standardised


def _start_from_best_reading(job: Job, rescaling: Rescaling) -> None:
    """A new model's weights suit standardised units, and a trained model's suit raw ones. The loss tells them apart."""
    network, (x, y) = job.members.networks[0], sample_batch(job)
    loss, readings = job.loss_of(network), list[tuple[float, Rescaling]]()
    with torch.no_grad(), isolated(job.device):
        for raw_inputs, raw_target in product((False, True), repeat=2):
            reading = Rescaling(rescaling.inputs if raw_inputs else {}, rescaling.target if raw_target else None)
            reading.from_raw(trial := copy.deepcopy(job.model_of(network)).eval())
            with evaluating(loss):
                scores = trial(*x)
                value, constant = (
                    float(loss(s, y).nan_to_num(torch.inf)) for s in (scores, scores.mean(0).expand_as(scores))
                )
            as_new = readings[0][0] if readings else value
            if not readings or value < constant - 1e-3 * abs(constant) or as_new - value > abs(value):
                readings.append((value, reading))
        min(readings, key=lambda pair: pair[0])[1].from_raw(job.model_of(network))


def sample_batch(job: Job) -> Batch:
    """Some of the first member's training rows, spread evenly."""
    index = job.training.index[0]
    return job.training.take(
        index[:: -(-len(index) // max(32, rows_at_once(job.training.x[0].shape, torch.device("cpu"))))]
    )


def require_skill(job: Job, member: int, column: str) -> None:
    """Refuse a model, trained on numbers that could not be rescaled, that is no better than a constant answer."""
    model = job.members.export(member, copy.deepcopy(job.trained)).to(job.device)
    (x, y), loss = sample_batch(job), job.loss_of(model).to(job.device)
    with torch.no_grad(), isolated(job.device), evaluating(model), evaluating(loss):
        scores = model(*x)
        starts = [scores.mean(0), torch.zeros_like(scores[0])]
        starts += [y.to(scores).mean(0), y.to(scores).median(0).values] if y.shape == scores.shape else []
        constant = min(starts, key=lambda start: float(loss(start.expand_as(scores), y))).clone().requires_grad_()
        search, values = torch.optim.LBFGS([constant], line_search_fn="strong_wolfe"), []

        def try_constant() -> Tensor:
            value = loss(constant.expand_as(scores), y)
            (constant.grad,) = torch.autograd.grad(value, constant)
            values.append(value.item())
            return value

        search.step(try_constant)
        if not float(loss(scores, y)) < min(values) - 0.02 * abs(min(values)):
            raise ValueError(
                f"the trained model is no better than a constant answer, and {column} is far from unit scale. "
                f"fit cannot rescale it for this model and loss, or beside a callback that reads gradients; "
                f"standardise it yourself, {AS_THEY_ARE}"
            )
