"""Checkpoints in the usual format. Only rank 0 opens the file, and holds a piece at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastcmv._mpi.ranks import Ranks
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._runs import checkpoint
from fastcmv._runs.checkpoint import Checkpoint, FilePath


def _pieces(edges: Integers, width: int) -> Iterator[tuple[int, slice]]:
    """Each rank in turn, with the stretches of its flattened share."""
    for rank, size in enumerate(np.diff(edges) * width):
        for piece in checkpoint.pieces(size):
            yield rank, piece


def write(ranks: Ranks, edges: Integers, path: FilePath, saved: Checkpoint) -> None:
    def gather(share: Floats) -> Iterator[Floats]:
        flat = share.ravel()
        for rank, piece in _pieces(edges, share[0].size):
            yield ranks.send({0: flat[piece]} if rank == ranks.rank else {})

    if ranks.rank == 0:
        checkpoint.write(path, saved, gather)
        return
    for share in checkpoint.arrays_of(saved.snapshot).values():
        for _ in gather(share):  # each turn sends a piece
            pass


def read(ranks: Ranks, cut: Callable[[int], Integers], path: FilePath) -> Checkpoint:
    """With this rank's share in the snapshot. ``cut`` gives the edges of the shares of N."""
    source: Any = checkpoint.opened(path) if ranks.rank == 0 else contextlib.nullcontext((0, 0))
    with source as (header, archive):
        header = ranks.collect(header)[0]
        edges = cut(header["options"]["n_particles"])
        with checkpoint.reporting_damage(path):
            return checkpoint.parse(header, lambda name: _scatter(ranks, edges, archive, name))


def _scatter(ranks: Ranks, edges: Integers, archive: Any, name: str) -> Floats:
    reader = checkpoint.ArrayReader(archive, name) if ranks.rank == 0 else None
    n, *shape = ranks.collect(reader and reader.shape)[0]
    if n != edges[-1]:
        raise ValueError(f"{name} does not match the header")
    share = np.empty((np.diff(edges)[ranks.rank], *shape))
    for rank, piece in _pieces(edges, math.prod(shape)):
        arrived = ranks.send({rank: reader.read(piece)} if reader else {})
        if rank == ranks.rank:
            share.reshape(-1)[piece] = arrived
    return share
