"""Converts data and weights between the user's units and standardised ones.

The standardising of an input folds into the Linear layer that takes it, and that of the target into the last one:

    W·(x − mean)/scale + b = (W/scale)·x + (b − W·mean/scale)
    (W·a + b)·scale + mean = (scale·W)·a + (scale·b + mean)
"""

from dataclasses import dataclass

from torch import Tensor, nn

from mlp_torch.data.scaling import Scaler
from mlp_torch.engine.edges import Edge
from mlp_torch.engine.rows import Batch


@dataclass
class Units:
    """How one of the model's arguments, or its target, is standardised."""

    edge: Edge
    scaler: Scaler

    def __call__(self, values: Tensor) -> Tensor:
        return self.scaler(values.cpu()).view(values.shape)

    def raw(self, values: Tensor) -> Tensor:
        return self.scaler.restore(values.cpu().reshape(-1, self.scaler.width)).view(values.shape)

    def convert(self, model: nn.Module, of_input: bool, to_raw: bool) -> None:
        tensors = model.state_dict()
        weight, bias, running_mean = (tensors.get(name or "") for name in self.edge)
        assert weight is not None
        mean, scale = self.scaler.mean.to(weight.device), self.scaler.scale.to(weight.device)
        if not to_raw:  # the inverse of standardising has the same form
            mean, scale = -mean / scale, 1 / scale
        if of_input:
            shift = weight.copy_(weight / scale).double() @ mean
            if bias is not None:
                bias.copy_(bias - shift)
            elif running_mean is not None:
                running_mean.copy_(running_mean + shift)
        else:
            weight.copy_(weight * scale[:, None])
            if bias is not None:
                bias.copy_(bias * scale + mean)


@dataclass
class Rescaling:
    inputs: dict[int, Units]  # by the argument's place
    target: Units | None
    loss_factor: float = 1.0  # turns a loss in standardised units into the user's

    def to_raw(self, model: nn.Module) -> None:
        for units in self.inputs.values():
            units.convert(model, of_input=True, to_raw=True)
        if self.target:
            self.target.convert(model, of_input=False, to_raw=True)

    def batch(self, batch: Batch, to_raw: bool) -> Batch:
        def converted(units: Units | None, values: Tensor) -> Tensor:
            return values if units is None else (units.raw(values) if to_raw else units(values)).to(values)

        return tuple(converted(self.inputs.get(n), x) for n, x in enumerate(batch[0])), converted(self.target, batch[1])

    def from_raw(self, model: nn.Module) -> None:
        if self.target:
            self.target.convert(model, of_input=False, to_raw=False)
        for units in self.inputs.values():
            units.convert(model, of_input=True, to_raw=False)
