"""A term's function must be finite wherever there is weight."""

import math

from fastcmv._errors import FilterError
from fastcmv._kernels.rows import all_finite
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import kernel


class NotFinite(FilterError):
    """Compiled code raises it with a pass's label."""

    def __init__(self, label: Integers | str) -> None:
        if not isinstance(label, str):
            name = "".join(map(chr, label))
            label = f"{name} turned NaN or infinite. Check the domain of its function"
        super().__init__(label)


@kernel(allocates=True)
def fail(label: Integers) -> None:
    raise NotFinite(label)


@kernel
def settle(rows: Floats, worker: Worker, label: Integers) -> None:
    """Fail if a tile's value is not finite, unless its particle has no weight: that one gets 0."""
    for i in range(len(rows)):
        row = rows[i, : worker.lanes]
        if not all_finite(row):
            for lane in range(row.size):
                if not math.isfinite(row[lane]):
                    if worker.log_weights[lane] > -math.inf:
                        fail(label)
                    row[lane] = 0.0
