"""Puts the simulated machine in the place of `torch.cuda`."""

from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.gpu.simulation.graphs import Graph
from tests.gpu.simulation.kernels import kernel_patches
from tests.gpu.simulation.machine import Machine
from tests.gpu.simulation.tensors import Operations, Placement

NAME = "simulated GPU"


@contextmanager
def simulated_gpus(count=2, memory=2**33):
    """Within this, torch finds `count` GPUs of so many bytes each. Triton's interpreter must be switched on."""
    machine = Machine(count, memory)
    placement = Placement(machine, operations := Operations(machine))
    backward, location = torch.autograd._engine_run_backward, torch.serialization.location_tag

    def backward_with_devices(*args, **kwargs):  # the rules of a ManualBackward run inside this call
        with placement:
            return backward(*args, **kwargs)

    patches = [
        *((torch.cuda, name, value) for name, value in _functions(machine).items()),
        *(kernel_patches(machine) if find_spec("triton") else ()),
        (torch._C, "_cuda_clearCublasWorkspaces", machine.clear_workspaces),
        (torch._C, "_cuda_endAllocateToPool", lambda device, pool: None),
        (torch.accelerator, "current_accelerator", lambda check_available=False: None),
        (torch.autograd, "_engine_run_backward", backward_with_devices),
        (torch.serialization, "location_tag", lambda storage: str(getattr(storage, "gpu", 0) or location(storage))),
    ]
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(patch.object(owner, name, value, create=True))
        with placement, operations:
            yield machine


def _functions(machine):
    def index(device=None):
        return machine.device(device).index

    @contextmanager
    def switched(name, value):
        before = getattr(machine, name)
        setattr(machine, name, value)
        try:
            yield
        finally:
            setattr(machine, name, before)

    def stream(number):
        return SimpleNamespace(number=number, wait_stream=lambda other: None)

    def synchronize(device=None):
        if machine.capturing:
            machine.capturing.refuse("synchronize")

    def seed_all(seed):
        for generator in machine.generators:
            generator.manual_seed(seed)

    def reset_peak(device=None):
        machine.peak[index(device)] = machine.allocated[index(device)]

    return {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "device_count": lambda: machine.count,
        "current_device": index,
        "set_device": lambda device: setattr(machine, "current", index(device)),
        "device": lambda device: switched("current", index(device)),
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (9, 0),
        "synchronize": synchronize,
        "Stream": lambda: stream(machine.new_stream()),
        "current_stream": lambda device=None: stream(machine.stream),
        "stream": lambda chosen: switched("stream", chosen.number),
        "CUDAGraph": partial(Graph, machine),
        "graph": lambda graph, pool=None, stream=None, *_, **__: graph.capture(stream.number if stream else 1),
        "graph_pool_handle": lambda: (0, 1),
        "is_current_stream_capturing": lambda: machine.capturing is not None,
        "empty_cache": synchronize,
        "mem_get_info": lambda device=None: (machine.free(index(device)), machine.memory),
        "memory_allocated": lambda device=None: machine.allocated[index(device)],
        "memory_reserved": lambda device=None: machine.allocated[index(device)],
        "max_memory_allocated": lambda device=None: machine.peak[index(device)],
        "reset_peak_memory_stats": reset_peak,
        "default_generators": machine.generators,
        "manual_seed_all": seed_all,
        "get_rng_state": lambda device=None: machine.generators[index(device)].get_state(),
        "set_rng_state": lambda state, device=None: machine.generators[index(device)].set_state(state),
        "get_rng_state_all": lambda: [generator.get_state() for generator in machine.generators],
        "set_rng_state_all": lambda states: [g.set_state(s) for g, s in zip(machine.generators, states, strict=True)],
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=machine.memory, major=9, minor=0),
    }
