"""Checkpoints in the usual format. Only rank 0 opens the file, and holds a piece at a time."""

import contextlib
import functools
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from fastcmv._mpi.ranks import Ranks
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._runs import checkpoint
from fastcmv._runs.checkpoint import Checkpoint

PIECE = 2**20  # numbers


def _pieces(edges: Integers, width: int) -> Iterator[tuple[int, slice]]:
    """Each rank in turn, with the stretches of its flattened share."""
    for rank, size in enumerate(np.diff(edges) * width):
        for first in range(0, size, PIECE):
            yield rank, slice(first, min(first + PIECE, size))


def write(ranks: Ranks, edges: Integers, path: str | os.PathLike[str], saved: Checkpoint) -> None:
    def arriving(share: Floats) -> Iterator[Floats]:
        flat = share.ravel()
        for rank, piece in _pieces(edges, share[0].size):
            yield ranks.send({0: flat[piece]} if rank == ranks.rank else {})

    def store(file: IO[bytes], header: Any, **shares: Floats) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            with archive.open("header.npy", "w") as entry:
                npy.write_array(entry, header)
            for name, share in shares.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    whole = {"shape": (int(edges[-1]), *share.shape[1:]), "fortran_order": False}
                    npy.write_array_header_1_0(entry, {"descr": share.dtype.str, **whole})
                    for piece in arriving(share):
                        entry.write(piece.tobytes())

    if ranks.rank == 0:
        checkpoint.write(path, saved, store)
        return
    for share in checkpoint.arrays_of(saved.snapshot).values():
        for _ in arriving(share):
            pass


def read(ranks: Ranks, cut: Callable[[int], Integers], path: str | os.PathLike[str]) -> Checkpoint:
    """With this rank's share in the snapshot. ``cut`` gives the edges of the shares of N."""
    with contextlib.ExitStack() as stack:
        header, archive = (
            stack.enter_context(checkpoint.opened(path)) if not ranks.rank else ({}, 0)
        )
        header = ranks.collect(header)[0]
        with checkpoint.blaming(path):
            n = header["options"]["n_particles"]
        fetch = functools.partial(_scatter, ranks, cut(n), archive)
        with checkpoint.blaming(path):
            return checkpoint.parse(header, fetch)


def _scatter(ranks: Ranks, edges: Integers, archive: Any, name: str) -> Floats:
    with contextlib.ExitStack() as stack:
        layout = None
        if ranks.rank == 0:
            entry = stack.enter_context(archive.zip.open(f"{name}.npy"))
            npy.read_magic(entry)
            layout = npy.read_array_header_1_0(entry)
        (n, *shape), _, dtype = ranks.collect(layout)[0]
        checkpoint.require_length(n, edges[-1])
        share = np.empty((np.diff(edges)[ranks.rank], *shape))
        for rank, piece in _pieces(edges, math.prod(shape)):
            count, parcels = piece.stop - piece.start, {}
            if ranks.rank == 0:  # zipfile checks the CRC as it reads the last byte
                parcels[rank] = np.frombuffer(entry.read(count * dtype.itemsize), dtype, count)
            arrived = ranks.send(parcels)
            if rank == ranks.rank:
                share.reshape(-1)[piece] = arrived
        return share
