"""Collective calls that cannot hang on an error.

Every exchange begins with a roll call of one integer. A rank that fails, wherever that is, answers
the next roll call, and then all the ranks raise its error.
"""

import contextlib
import dataclasses
import hashlib
import json
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from fastcmv._cloud import Cloud
from fastcmv._compiler.function import UserFunction
from fastcmv._measure.term import Term
from fastcmv._numba.arrays import Floats
from fastcmv._runs.probing import code_digest


class _FailedElsewhere(BaseException):
    """Carries a sound rank to the end of `Ranks.together`, past every ``except Exception``."""


class Ranks:
    def __init__(self, comm: Any) -> None:
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise ValueError(
                f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, or None: {comm!r}"
            )
        self._comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self._failures = np.zeros(1, np.int64)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. Every exchange belongs in one."""
        try:
            yield
            self._roll_call()
        except _FailedElsewhere:
            raise self._common_error(None) from None
        except BaseException as own:
            self._count_failures(1)
            if (error := self._common_error(own)) is own:
                raise
            raise error from None

    def _count_failures(self, own: int) -> int:
        self._failures[0] = own
        self._comm.Allreduce(MPI.IN_PLACE, self._failures)
        return self._failures.item()

    def _roll_call(self) -> None:
        if self._count_failures(0):
            raise _FailedElsewhere

    def _common_error(self, own: BaseException | None) -> BaseException:
        """The fullest account: of a NaN, the ranks that do not hold it can say little."""
        errors = self._comm.allgather(None if own is None else _portable(own))
        failed = [rank for rank, error in enumerate(errors) if error is not None]
        chosen = max(failed, key=lambda rank: len(str(errors[rank])))
        if chosen == self.rank and own is not None:
            return own
        errors[chosen].add_note(f"raised on MPI rank {chosen}")
        return errors[chosen]

    def add_up(self, array: Any) -> Any:
        """Replace the array by its sum over the ranks."""
        self._roll_call()
        self._comm.Allreduce(MPI.IN_PLACE, array)
        return array

    def stack(self, row: Any) -> Floats:
        """Every rank's numbers, along a new first axis."""
        own = np.array(row, float, order="C")
        rows = np.empty((self.size, *own.shape))
        self._roll_call()
        self._comm.Allgather(own, rows)
        return rows

    def collect(self, value: Any) -> list[Any]:
        """Every rank's object, of any size: mpi4py's plain ``allgather`` may stop at 2 GiB."""
        # Pickled before the roll call, since that may fail. An array then travels without a copy.
        packed = np.frombuffer(pickle.dumps(value), np.uint8)
        self._roll_call()
        return [pickle.loads(each) for each in pkl5.Intracomm(self._comm).allgather(packed)]

    def send(self, parcels: dict[int, Floats]) -> Floats:
        """Send each array to its rank. Returns what arrives, flat, in the order of the ranks."""
        sent = np.zeros(self.size, np.int64)  # how many numbers go to each rank
        due = np.zeros(self.size, np.int64)  # and come from it
        sent[list(parcels)] = [parcel.size for parcel in parcels.values()]
        outgoing = np.concatenate([(), *(parcels[rank].ravel() for rank in sorted(parcels))])
        self._roll_call()
        self._comm.Alltoall(sent, due)
        incoming = np.empty(due.sum())
        self._roll_call()
        self._comm.Alltoallv([outgoing, sent], [incoming, due])
        return incoming

    def require_same(self, **aspects: Any) -> None:
        """Refuse values that differ between the ranks, by the name of the first."""
        own = {name: _digest(value) for name, value in aspects.items()}
        first, *others = self.collect(own)
        for rank, other in enumerate(others, 1):
            if differing := [name for name in first if first[name] != other.get(name)]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in their {differing[0]}. Every rank must make the "
                    "same calls with the same arguments; seed whatever makes them"
                )


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _digest(value: Any) -> bytes:
    def plain(item: Any) -> Any:
        if isinstance(item, UserFunction):
            return code_digest(item)
        if isinstance(item, Term):
            settings = {k: v for k, v in vars(item).items() if not k.startswith("_")}
            return [type(item).__name__, settings]
        if isinstance(item, Cloud):
            return [item.x, item.log_weights]
        if isinstance(item, Mapping):
            return dict(item)
        if dataclasses.is_dataclass(item):
            return [getattr(item, field.name) for field in dataclasses.fields(item)]
        if isinstance(item, np.ndarray):
            return f"{item.shape} {hashlib.sha256(np.ascontiguousarray(item).data).hexdigest()}"
        return type(item).__name__ if not isinstance(item, np.generic) else str(item)

    return hashlib.sha256(json.dumps(value, default=plain).encode()).digest()
