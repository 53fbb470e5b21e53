"""Simulated GPUs, on which the code round the kernels can be tested without a real one.

A simulated tensor is a CPU tensor whose storage carries a label such as cuda:0. The simulation refuses what CUDA
refuses, and what CUDA would answer with garbage. It knows nothing of speed, races between streams, or NCCL.

    machine.py   the state of the simulated machine: memory, random numbers, streams and cuBLAS's workspaces
    tensors.py   which device each tensor is on, and which operations are allowed between devices
    graphs.py    CUDA graphs, which record operations and replay them
    kernels.py   Triton's kernels, which run in its interpreter
    patches.py   `simulated_gpus`, which puts all of these in the place of `torch.cuda`
"""
