"""The cloud as the engine holds it: in tiles that each fit in a core's first-level cache."""

import math

import numpy as np

from fastcmv._compiler.frame import Frame, Scope, Shape
from fastcmv._compiler.loops import FAILURE_WORDS
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, aligned_zeros
from fastcmv._numba.jit import inlined
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import MAX_THREADS


class Worker(Frame):
    """A thread's frame, with its working memory."""

    tile: int
    log_weights: Floats1  # of the live lanes
    scratch: Floats2  # for the results of tile loops
    work: Floats1  # for the bits that normals are made from


class Particles(Struct):
    n: int
    whole: int  # N: more than n, if other MPI ranks hold the rest
    x: Floats3  # (tiles, components, tile size)
    spare: Floats3  # resampling fills it, and swaps it with x
    swapped: bool
    log_weights: Floats1  # not normalised
    equal: bool  # all log-weights are zero
    log_total: float  # of the weights, as of the last sweep that summed them
    ess: float
    local: Floats3  # the values of per-particle terms
    scope: Scope
    workers: list[Worker]
    threads: int

    def __init__(self, n: int, shape: Shape) -> None:
        self.shape, self.components = shape, math.prod(shape)
        self.tile_size = tile_size(self.components)
        self.tiles = -(-n // self.tile_size)
        super().__init__(n=n, whole=n, x=self.new_rows(self.components), threads=1)
        self.log_weights = aligned_zeros(n)
        self.equal, self.log_total = True, math.log(n)

    def new_rows(self, rows: int) -> Floats:
        """Zeroed memory with this many values for each particle."""
        return aligned_zeros(self.tiles, rows, self.tile_size)

    def hire_workers(self, scratch: int, z: int, previous: int, point: int) -> None:
        """Make a worker for each thread that may run, with so many rows of each kind."""
        size = self.tile_size
        self.workers = [
            Worker(
                scope=self.scope,
                scratch=aligned_zeros(scratch, size),
                z=aligned_zeros(z, size),
                previous=aligned_zeros(previous, size),
                point=aligned_zeros(point),
                work=aligned_zeros(size // 2),
                failure=np.zeros(FAILURE_WORDS, np.int64),
            )
            for _ in range(min(MAX_THREADS, self.tiles))
        ]

    def current(self) -> Floats:
        """The tiles that compiled code knows as ``x``."""
        return self.spare if self.swapped else self.x

    def write(self, first: int, x: Floats) -> None:
        """Set the states from particle ``first`` on."""
        size, d = self.tile_size, self.components
        if head := min(-first % size, len(x)):
            self.current()[first // size].T[first % size :][:head] = x[:head].reshape(head, d)
            first, x = first + head, x[head:]
        whole, rest = divmod(len(x), size)
        tiles = self.current()[first // size :].swapaxes(1, 2)
        tiles[:whole] = x[: whole * size].reshape(whole, size, d)
        if rest:
            tiles[whole, :rest] = x[whole * size :].reshape(rest, d)

    def states(self, *, copy: bool) -> Floats:
        """The states with a row for each particle. Without ``copy`` they may be a view."""
        if not self.shape:  # tiles of one row lie end to end
            return np.array(self.current().ravel()[: self.n], copy=copy)
        tiles = self.current()[..., : self.n].swapaxes(1, 2)
        tiles = np.array(tiles, order="C", copy=copy or None)
        return tiles.reshape(-1, *self.shape)[: self.n]


def tile_size(components: int) -> int:
    return 1024 if components == 1 else 512 if components <= 4 else 256 if components <= 16 else 128


@inlined
def select_tile(worker: Worker, particles: Particles, tile: int) -> None:
    """Point a worker at a tile."""
    x = particles.x[tile]
    first = tile * x.shape[1]
    lanes = min(x.shape[1], particles.n - first)
    worker.tile, worker.first, worker.lanes = tile, first, lanes
    worker.x, worker.local = x, particles.local[tile]
    worker.log_weights = particles.log_weights[first : first + lanes]
