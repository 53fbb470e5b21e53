"""Which device each tensor is on.

`Placement` sees the calls that Python code makes, and applies torch's rules on mixing devices to them. `Operations`
sees the operators that those calls come down to, autograd's included, and runs them as the device would.
"""

from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.simulation.machine import gpu_of, mapped, storage_of, tensors_in, uses_tf32

CPU = torch.device("cpu")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
ATTRIBUTES = {
    Tensor.device.__get__: lambda gpu: gpu,
    Tensor.is_cuda.__get__: lambda gpu: True,
    Tensor.is_cpu.__get__: lambda gpu: False,
    Tensor.get_device: lambda gpu: gpu.index,
}
MOVES = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as)
ANY_DEVICES = {"copy_", "view_as", "expand_as", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
INDEXING = {"__getitem__", "__setitem__"}
NO_CPU_SCALARS = {"stack", "cat", "equal", "_fused_adamw_", "_fused_sgd_"}  # elsewhere one counts as a Python number
PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}  # where the factors start


class Placement(TorchFunctionMode):
    def __init__(self, machine, operations):
        super().__init__()
        self.machine, self.operations = machine, operations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__" or function in ATTRIBUTES:
            gpu = function in ATTRIBUTES and gpu_of(args[0])
            return ATTRIBUTES[function](gpu) if gpu else function(*args, **kwargs)
        if function in MOVES:
            return self._move(function, *args, **kwargs)
        if name == "__deepcopy__":  # whose further argument holds other tensors, and in the end the copy
            return self._on(gpu_of(args[0]) or CPU, partial(function, memo=args[1]), args[:1], {})
        gpu = self._common_gpu(name, tensors_in(args, kwargs), kwargs.get("out"))
        if gpu and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {gpu} device type tensor to numpy. Use Tensor.cpu() first.")
        if gpu and name == "tolist":
            self._wait_for_device(name)
        if kwargs.get("device") is not None and name != "_parse_to":
            target = self._resolved(kwargs["device"])
            if name in ("tensor", "as_tensor"):
                made = self._move(Tensor.to, function(*args, **kwargs | {"device": None}), target)
                return made.detach().requires_grad_() if kwargs.get("requires_grad") else made
            gpu, kwargs["device"] = (target, CPU) if target.type == "cuda" else (CPU, target)
        return self._on(gpu, function, args, kwargs) if gpu else function(*args, **kwargs)

    def _on(self, device, function, args, kwargs):
        before, self.operations.device = self.operations.device, device
        try:
            result = function(*args, **kwargs)
        finally:
            self.operations.device = before
        self.operations.label(result, (args, kwargs), device)
        return result

    def _resolved(self, device):
        is_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
        return self.machine.device(device) if is_gpu else torch.device(device)

    def _move(self, function, tensor, *args, copy=False, **kwargs):
        source = gpu_of(tensor) or tensor.device
        if function in (Tensor.cpu, Tensor.cuda):
            named = args[0] if args else kwargs.get("device")
            target, dtype = CPU if function is Tensor.cpu else self.machine.device(named), None
        elif args and isinstance(args[0], Tensor):
            target, dtype = gpu_of(args[0]) or args[0].device, args[0].dtype
        else:
            target, dtype, *_ = torch._C._nn._parse_to(*args[:3], **kwargs)
        target = source if target is None else self._resolved(target)
        if "cuda" not in (source.type, target.type):
            return tensor.to(target, dtype, copy=copy)
        if source != target:
            self._wait_for_device("a copy between devices")
        return self._on(target, Tensor.to, (tensor, CPU, dtype), {"copy": copy or source != target})

    def _common_gpu(self, name, tensors, out):
        """The GPU that a call runs on, if any, once its tensors are known to be where it can reach them."""
        homes = [gpu_of(tensor) for tensor in tensors]
        if (gpu := next(filter(None, homes), None)) is None:
            return None
        strangers = [tensor for tensor, home in zip(tensors, homes, strict=True) if home != gpu]
        written = tensors_in(out) or (tensors[:1] if name.endswith("_") and not name.endswith("__") else [])
        if name not in NO_CPU_SCALARS:
            strangers = [t for t in strangers if t.ndim or gpu_of(t) or any(t is each for each in written)]
        if strangers and (name in ANY_DEVICES or (name in INDEXING and homes[0])):
            self._wait_for_device("a copy between devices")
            return homes[0] or CPU
        if strangers:
            other = gpu_of(strangers[0]) or CPU
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {gpu} and {other}")
        return gpu

    def _wait_for_device(self, what):
        if self.machine.capturing:
            self.machine.capturing.refuse(what)


class Operations(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine, self.device = machine, None  # that of the call which is under way, if it involves a GPU

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, machine, device = kwargs or {}, self.machine, self.device
        if device not in (None, CPU) and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE):
            with self:  # in inference mode, `linear` and its like arrive whole
                return operator._op_dk(COMPOSITE, *args, **kwargs)
        if device in (None, CPU) or operator.is_view:
            return operator(*args, **kwargs)
        name, run, graph = operator.overloadpacket.__name__, operator, machine.capturing
        if name in PRODUCTS:
            workspace = machine.workspace(device)
            run = partial(_in_tf32, operator, PRODUCTS[name]) if uses_tf32() else operator
            if graph:
                graph.workspaces.append(workspace)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            if machine.stuck_in_capture and not graph:
                raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
            run = partial(_drawing_from, machine.generators[device.index], operator)
        if graph and _reads_back(operator, args):
            graph.refuse(name)
        if graph:
            graph.protect(_written(operator, args, kwargs))
        result = run(*args, **kwargs)
        self.label(result, (args, kwargs), device)
        if graph:
            graph.record(run, args, kwargs, result)
        return result

    def label(self, result, inputs, device):
        """Put the tensors that a call has made on its device."""
        made = [s for s in map(storage_of, tensors_in(result)) if s is not None and not hasattr(s, "gpu")]
        if made and device != CPU:
            given = [storage_of(tensor) for tensor in tensors_in(inputs)]
            for storage in made:
                if not hasattr(storage, "gpu") and not any(storage is each for each in given):
                    self.machine.allocate(storage, device)


def _reads_back(operator, args):
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


def _written(operator, args, kwargs):
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])


def _in_tf32(operator, first, *args, **kwargs):
    """cuBLAS rounds both factors to the nearest number with 10 bits after the point."""

    def rounded(factor):
        if factor.dtype != torch.float32:
            return factor
        return ((factor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    return operator(*args[:first], *mapped(rounded, Tensor, args[first:]), **kwargs)


def _drawing_from(generator, operator, *args, **kwargs):
    """A GPU has random numbers of its own. Not every operator takes a generator, so the CPU's is swapped."""
    own = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return operator(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(own)
