"""The state of the simulated machine."""

import weakref
from dataclasses import dataclass

import torch

STREAMS = 32  # torch hands out this many streams in turn, so two graphs can be captured on the same one


class SimulatedFault(BaseException):
    """What would crash a real GPU or give a wrong result. It is no Exception, so that no fallback can hide it."""


@dataclass
class Workspace:
    """cuBLAS's scratch memory. It comes from a graph's own pool if it is first needed during a capture."""

    graph: weakref.ref | None
    cleared: bool = False

    @property
    def usable(self):
        return not self.cleared or (self.graph is not None and self.graph() is not None)


class Machine:
    def __init__(self, count, memory):
        self.count, self.memory = count, memory
        self.taken_by_others = 0  # bytes of each GPU that other programs hold
        self.allocated, self.peak = [0] * count, [0] * count
        self.generators = tuple(torch.Generator() for _ in range(count))
        self.current, self.stream, self.streams_made = 0, 0, 0
        self.workspaces = {}  # by device and stream
        self.capturing = None  # the graph that is being captured
        self.stuck_in_capture = False  # as torch 2.11 leaves the random numbers after a capture has failed
        self.graphs, self.replays = weakref.WeakSet(), 0
        self.used = set()  # the numbers of the GPUs that have held a tensor

    def device(self, name=None):
        """The GPU that a name, number or device stands for, where no number means the current one."""
        index = name if isinstance(name, int) or name is None else torch.device(name).index
        if (index := self.current if index is None else index) >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def free(self, index):
        return self.memory - self.taken_by_others - self.allocated[index]

    def allocate(self, storage, device):
        if (size := storage.nbytes()) > self.free(device.index):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        storage.gpu, storage.pool = device, self.capturing and weakref.ref(self.capturing)
        self.used.add(device.index)
        self._count(device.index, size)
        weakref.finalize(storage, self._count, device.index, -size)

    def workspace(self, device):
        fresh = Workspace(self.capturing and weakref.ref(self.capturing))
        return self.workspaces.setdefault((device, self.stream), fresh)

    def clear_workspaces(self, stream=None):
        for key in [key for key in self.workspaces if stream in (None, key[1])]:
            self.workspaces.pop(key).cleared = True

    def new_stream(self):
        self.streams_made += 1
        return 1 + self.streams_made % STREAMS

    def _count(self, index, size):
        self.allocated[index] += size
        self.peak[index] = max(self.peak[index], self.allocated[index])


def storage_of(tensor):
    """None for a tensor that has no memory of its own, such as one that `vmap` or an exporter is tracing."""
    with torch._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            return None


def gpu_of(tensor):
    return getattr(storage_of(tensor), "gpu", None)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def mapped(function, kind, value):
    """`value`, with `function` applied to everything of that kind in it."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, kind, each) for key, each in value.items()}
    return type(value)(mapped(function, kind, each) for each in value) if type(value) in (list, tuple) else value


def uses_tf32():
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
