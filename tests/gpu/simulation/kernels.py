"""Triton's kernels on a simulated GPU. They run in Triton's interpreter, which by itself knows no TF32."""

from functools import partial

import numpy as np

from tests.gpu.simulation.graphs import unsimulated
from tests.gpu.simulation.machine import SimulatedFault, gpu_of, tensors_in


def kernel_patches(machine):
    from triton.runtime import interpreter

    run, dot = interpreter.InterpretedFunction.run, interpreter.InterpreterBuilder.create_dot

    def launch(kernel, *args, **kwargs):
        if {gpu_of(tensor) for tensor in tensors_in(args, kwargs)} != {machine.device()}:
            raise SimulatedFault(f"{kernel.fn.__name__} was launched on {machine.device()} with tensors from elsewhere")
        with unsimulated():
            if machine.capturing:
                return machine.capturing.record(partial(interpreted, kernel), args, kwargs, None)
            return interpreted(kernel, *args, **kwargs)

    def interpreted(kernel, *args, **kwargs):
        with np.errstate(all="ignore"):  # a tile's spare lanes may overflow
            return run(kernel, *args, **kwargs)

    def product(builder, a, b, total, precision, *rest):
        """Unlike cuBLAS, Triton cuts a factor's last 13 bits off without rounding."""
        if precision.name == "TF32":
            a, b = (type(a)((f.data.view(np.int32) & -0x2000).view(np.float32), f.dtype) for f in (a, b))
        return dot(builder, a, b, total, precision, *rest)

    return [(interpreter.InterpretedFunction, "run", launch), (interpreter.InterpreterBuilder, "create_dot", product)]
