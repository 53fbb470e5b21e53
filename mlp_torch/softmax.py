"""torch's softmax and log-softmax over the last axis, which both subtract the row's maximum first.

On a CPU torch vectorises along that axis, and is several times slower when it is shorter than a vector. Few classes
are therefore handed over transposed, which vectorises along the rows.
"""

from torch import Tensor

VECTOR = 16


def softmax(s: Tensor) -> Tensor:
    return s.mT.softmax(-2).mT if short_rows(s) else s.softmax(-1)


def log_softmax(s: Tensor) -> Tensor:
    return s.mT.log_softmax(-2).mT if short_rows(s) else s.log_softmax(-1)


def short_rows(s: Tensor) -> bool:
    return s.is_cpu and s.ndim > 1 and s.shape[-1] < VECTOR <= s.shape[-2]
