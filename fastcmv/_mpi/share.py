"""What a rank holds of a cloud."""

import dataclasses
from typing import Any

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._data.numbers import read_only
from fastcmv._numba.arrays import Floats


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CloudShare:
    """The particles ``x`` from number ``first`` on, out of ``n_particles`` on all the ranks.

    It has no ``mean`` or ``quantile``, since those of a share are not the filter's.
    """

    x: Floats
    first: int
    n_particles: int
    _log_weights: Floats | None  # None if they are equal
    _log_total: float

    @property
    def log_weights(self) -> Floats:
        logs = np.zeros(len(self)) if self._log_weights is None else self._log_weights
        return read_only(logs - self._log_total)

    @property
    def weights(self) -> Floats:
        """They sum to one over all the ranks, and here to this share's part of the weight."""
        return read_only(np.exp(self.log_weights))

    def gather(self, comm: Any) -> Cloud:
        """The whole cloud, which must fit in each rank's memory. Every rank must call this."""
        from fastcmv._mpi.ranks import Ranks  # here, so that a share unpickles without MPI

        with (ranks := Ranks(comm)).together():
            shares = ranks.collect(self)
            x = np.concatenate([share.x for share in shares])
            if len(x) != self.n_particles:
                raise ValueError("comm must be the communicator that the filter ran on")
            if self._log_weights is None:
                return Cloud._adopt(x, None)
            return Cloud._adopt(x, np.concatenate([share._log_weights for share in shares]))

    def __len__(self) -> int:
        return len(self.x)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Cloud, name):
            raise AttributeError(f"a CloudShare has no {name}")
        raise AttributeError(
            f"with comm= this is only one rank's share of the cloud, so it has no {name}. Read the "
            f"result's rows, use record=, or call .gather(comm).{name} on every rank"
        )

    def __repr__(self) -> str:
        return f"<CloudShare of {len(self)} particles out of {self.n_particles}>"
