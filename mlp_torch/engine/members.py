"""The weights of the networks being trained, in flat buffers with a leading member axis."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mlp_torch.memory import require_memory
from mlp_torch.runtime import isolated, reseed

ALIGNMENT = 16  # elements; every parameter starts where vector loads can
COPIES = 6  # the model, the weights in training, their gradient, two moments and the best weights


class ModelWithLoss(nn.Module):
    """A model, with a loss that has parameters of its own. Each member trains its own copy of both."""

    def __init__(self, model: nn.Module, loss: nn.Module) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *x: Tensor) -> Tensor:
        return self.model(*x)


class Members:
    """`count` copies of a model, whose trainable parameters are views of the rows of `values`: (members, P).

    The first copy starts from the model's weights and the others from fresh ones. The model itself is never aliased.
    """

    def __init__(self, model: nn.Module, count: int, device: torch.device, seed: int) -> None:
        self.places: dict[str, tuple[int, torch.Size]] = {}
        end = 0
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.places[name] = (end, parameter.shape)
                end += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
        self.values = torch.zeros(count, end, dtype=trainable_dtype(model), device=device)
        self.moments = self.values.new_zeros(2, count, end)  # the optimizer's; SGD uses only the first
        self.networks = [self._network(model, member, seed) for member in range(count)]
        self.evaluating = _kept_in_evaluation(model)
        self.train(True)
        self.best = [tensor.clone() for _, tensor in self._state()]

    def view(self, flat: Tensor, name: str) -> Tensor:
        """One parameter's part of a buffer laid out like `values`: (..., P) -> (..., *its shape)."""
        start, shape = self.places[name]
        return flat[..., start : start + shape.numel()].view((*flat.shape[:-1], *shape))

    def parameters(self, member: int) -> dict[str, Tensor]:
        """A member's trainable parameters, by name."""
        return {name: self.networks[member].get_parameter(name) for name in self.places}

    def train(self, mode: bool) -> None:
        for network in self.networks:
            network.train(mode)
            for name in self.evaluating:
                network.get_submodule(name).training = False

    @torch.no_grad()
    def reattach(self) -> None:
        """Make each parameter a view of `values` again, in case someone has given it new `data`."""
        for member, row in enumerate(self.values):
            for name, parameter in self.parameters(member).items():
                if (place := self.view(row, name)).data_ptr() != parameter.data_ptr():
                    parameter.data = place.copy_(parameter)

    def keep(self, chosen: Tensor) -> None:
        """Make the present weights the best of each member for which `chosen` is true, without reading it."""
        for (member, live), best in zip(self._state(), self.best, strict=True):
            torch.where(chosen[:, None] if member is None else chosen[member], live, best, out=best)

    def rewind(self, member: int | None = None) -> None:
        """Go back to the best weights and forget the moments, for one member or for all."""
        rows = slice(None) if member is None else member
        self.moments[:, rows] = 0
        self.values[rows] = self.best[0][rows]
        for each in range(len(self.networks)) if member is None else [member]:
            self._restore_buffers(each, self.networks[each])

    @torch.no_grad()
    def export(self, member: int, model: nn.Module) -> nn.Module:
        """Copy a member's best weights and buffers into `model`, on whatever device that is."""
        self._restore_buffers(member, model)
        for name in self.places:
            model.get_parameter(name).copy_(self.view(self.best[0][member], name))
        return model.eval()

    def tensors(self) -> list[Tensor]:
        """All that changes in training."""
        return [*(live for _, live in self._state()), *self.best, self.moments]

    def _restore_buffers(self, member: int, model: nn.Module) -> None:
        count = (len(self.best) - 1) // len(self.networks)
        for buffer, best in zip(model.buffers(), self.best[1 + member * count : 1 + (member + 1) * count], strict=True):
            buffer.copy_(best)

    def _state(self) -> Iterator[tuple[int | None, Tensor]]:
        """`values`, which all members share, then each buffer (running statistics, say) with its member."""
        yield None, self.values
        for member, network in enumerate(self.networks):
            yield from ((member, buffer) for buffer in network.buffers())

    @torch.no_grad()
    def _network(self, model: nn.Module, member: int, seed: int) -> nn.Module:
        network = copy.deepcopy(model)
        for original, copied in zip(model.parameters(), network.parameters(), strict=True):
            for hook in (original._backward_hooks or {}).values():  # deepcopy leaves these behind
                copied.register_hook(hook)
            for hook in (original._post_accumulate_grad_hooks or {}).values():
                copied.register_post_accumulate_grad_hook(hook)
        if member:
            _draw_again(network.cpu(), seed, member)
        network.to(self.values.device)
        for name in self.places:
            parameter = network.get_parameter(name)
            parameter.data = self.view(self.values[member], name).copy_(parameter)
        if member and any(torch.equal(self.values[member], self.values[other]) for other in {0, member - 1}):
            raise ValueError(
                "the members would all start with the same weights, and so be one network; "
                "give the model a reset_parameters method that draws new ones, or train one member"
            )
        return network


def require_room(model: nn.Module, members: int, rows: int, device: torch.device) -> None:
    """Refuse to train copies of a model, which may still be on the meta device, that cannot fit with their batches."""
    count = sum(parameter.numel() for parameter in model.parameters())
    widths = sum(layer.out_features for layer in model.modules() if isinstance(layer, nn.Linear))
    size = trainable_dtype(model).itemsize * members * (COPIES * count + 3 * rows * widths)
    what = f"{members * count:,} parameters with their optimizer, at {rows:,} rows a step,"
    require_memory(size, what, "use narrower layers, a smaller batch or fewer members", device)


def trainable_dtype(model: nn.Module) -> torch.dtype:
    dtypes = {p.dtype for p in model.parameters() if p.requires_grad}
    if not dtypes:
        raise ValueError("the model has no parameter to train; unfreeze one with requires_grad_()")
    if dtypes not in ({torch.float32}, {torch.float64}):
        found = ", ".join(sorted(map(str, dtypes)))
        raise ValueError(f"parameters must be all float32 or all float64, got {found}; call model.float()")
    return dtypes.pop()


def _kept_in_evaluation(model: nn.Module) -> list[str]:
    """The submodules that were put in evaluation mode on purpose: frozen parts, and single layers of a training part.

    Any other is so only because the whole model is, as after an earlier `fit`, and goes back into training mode.
    """
    kept = []
    for name, module in model.named_modules():
        parameters, parent = list(module.parameters()), model.get_submodule(name.rpartition(".")[0])
        frozen = bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
        plain = not module._modules or not parameters
        if frozen or (name and plain and parent.training):
            kept += [inner for inner, part in module.named_modules(prefix=name) if not part.training]
    return kept


def _draw_again(network: nn.Module, seed: int, member: int) -> None:
    """Initialise the trainable parameters afresh. Frozen ones and buffers stay as they are.

    If no layer knows how, each parameter's values are shuffled, which keeps the distribution they were drawn from.
    """
    start = {parameter: parameter.clone() for parameter in network.parameters() if parameter.requires_grad}
    fixed = [(t, t.clone()) for t in (*network.parameters(), *network.buffers()) if not t.requires_grad]
    with isolated(cpu := torch.device("cpu")):
        reseed(cpu, seed, "member", member)
        for module in network.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        for parameter in start if all(torch.equal(*pair) for pair in start.items()) else ():
            parameter.copy_(parameter.flatten()[torch.randperm(parameter.numel())].view(parameter.shape))
    for tensor, value in fixed:
        tensor.copy_(value)
