"""CUDA graphs. Like real ones, they hold addresses and not tensors, and replay no Python."""

import weakref
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tests.gpu.simulation.machine import SimulatedFault, gpu_of, mapped, storage_of, tensors_in


@contextmanager
def unsimulated():
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
        yield


class Address:
    """Where a tensor was during the capture. Only memory from the graph's own pool is kept alive by it."""

    def __init__(self, tensor, graph):
        storage = storage_of(tensor if gpu_of(tensor) else (tensor := tensor.clone()))  # a CPU scalar is copied in
        pool = getattr(storage, "pool", None)
        self.kept = storage if not gpu_of(tensor) or (pool and pool() is graph) else None
        self.storage, self.dtype = weakref.ref(storage), tensor.dtype
        self.layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        if (storage := self.storage()) is None:
            raise SimulatedFault("a graph was replayed after one of its tensors had been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Graph:
    def __init__(self, machine):
        self.machine, self.calls, self.workspaces = machine, [], []
        self.stream, self.invalid, self.originals = None, False, {}
        machine.graphs.add(self)

    def __del__(self):
        if self.stream is not None:
            self.machine.clear_workspaces(self.stream)
            if self.machine.capturing:  # destroying a graph is itself not permitted during a capture
                self.machine.capturing.invalid = True

    @contextmanager
    def capture(self, stream):
        """As `torch.cuda.graph`, which does not go back to the earlier stream if the capture is invalid."""
        machine = self.machine
        before, randomness = machine.stream, [generator.get_state() for generator in machine.generators]
        machine.stream, machine.capturing, self.stream = stream, self, stream
        try:
            yield
        finally:
            machine.capturing, machine.stuck_in_capture = None, self.invalid
            with unsimulated():  # capturing runs nothing, so what was run here to find the shapes is undone
                for storage, original in self.originals.values():
                    storage.copy_(original)
            self.originals.clear()
            for generator, state in zip(machine.generators, randomness, strict=True):
                generator.set_state(state)
            if self.invalid:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            machine.stream = before

    def refuse(self, what):
        self.invalid = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")

    def protect(self, tensors):
        for storage in map(storage_of, tensors):
            if id(storage) not in self.originals:
                self.originals[id(storage)] = (storage, storage.clone())

    def record(self, run, args, kwargs, result):
        given = [storage_of(tensor) for tensor in tensors_in(args, kwargs)]
        made = [None if any(storage_of(t) is each for each in given) else t for t in tensors_in(result)]
        self.calls.append((run, *mapped(lambda tensor: Address(tensor, self), Tensor, (args, kwargs, made))))

    def replay(self):
        if not all(workspace.usable for workspace in self.workspaces):
            raise SimulatedFault("a graph was replayed after its cuBLAS workspace had been freed")
        self.machine.replays += 1
        with unsimulated():
            for run, *addresses in self.calls:
                args, kwargs, places = mapped(Address.tensor, Address, addresses)
                for place, result in zip(places, tensors_in(run(*args, **kwargs)), strict=False):
                    if place is not None:
                        place.copy_(result)
