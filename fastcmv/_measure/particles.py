"""The cloud as the engine holds it: in tiles that each fit in a core's first-level cache.

Tiled memory has the shape (tiles, rows, tile size). A *row* holds one number for each particle of
a tile, and a particle's place in it is its *lane*.
"""

import math
from collections.abc import Callable

import numpy as np

from fastcmv._compiler.frame import Frame, Scope, Shape
from fastcmv._compiler.loops import FAILURE_WORDS
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, Integers1, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import MAX_THREADS


class Worker(Frame):
    """A thread's frame, with its working memory."""

    number: int  # its place in the memory of `Particles.new_scratch`
    tile: int
    log_weights: Floats1  # of the live lanes
    scratch: Floats2  # for the results of tile loops
    # No phase needs more than one of these two and ``z``, so they share a row of the cache.
    noise: Floats1
    weights: Floats1
    temporary: Floats1  # a row that holds nothing from one call to the next
    work: Floats1  # for the bits that normals are made from
    # With qmc, what stands in for `draw_normals`: of a row, the worker, purpose, step and draw.
    quasi_normals: Callable[[Floats1, "Worker", int, int, int], None] | None


class Particles(Struct):
    n: int
    whole: int  # N: more than n, if other MPI ranks hold the rest
    x: Floats3
    attached: Floats3  # other rows that belong to a particle, and go to its children
    # Resampling fills these two, and swaps them with the two above.
    spare: Floats3
    spare_attached: Floats3
    swapped: bool
    ancestors: Integers1  # of the last resampling; empty unless something reads them
    log_weights: Floats1  # not normalised
    equal: bool  # all log-weights are zero
    log_total: float  # of the weights, as of the last sweep that summed them
    ess: float
    local: Floats3  # the values of per-particle terms
    scope: Scope
    workers: list[Worker]
    threads: int

    def __init__(self, n: int, shape: Shape, largest_tile: int = 1024) -> None:
        self.shape = shape
        self.components = math.prod(shape)
        self.tile_size = min(tile_size(self.components), largest_tile)
        self.tiles = -(-n // self.tile_size)
        self.n_workers = min(MAX_THREADS, self.tiles)
        super().__init__(
            n=n,
            whole=n,
            x=self.new_rows(self.components),
            log_weights=aligned_zeros(n),
            equal=True,
            log_total=math.log(n),
            threads=1,
        )

    def new_rows(self, rows: int) -> Floats:
        """Zeroed memory with this many rows for each tile."""
        return aligned_zeros(self.tiles, rows, self.tile_size)

    def new_scratch(self, rows: int, workers: int | None = None) -> Floats:
        """Zeroed memory with this many rows for each worker, or for the first few."""
        return aligned_zeros(workers or self.n_workers, rows, self.tile_size)

    def add_workers(self, scratch: int, z: int, previous: int, point: int) -> None:
        """Make a worker for each thread that may run, with so many rows of each kind."""
        z_end = scratch + max(z, 1)
        previous_end = z_end + previous
        self.workers = [
            Worker(
                number=number,
                scope=self.scope,
                scratch=rows[:scratch],
                z=rows[scratch:z_end],
                noise=rows[scratch],
                weights=rows[scratch],
                previous=rows[z_end:previous_end],
                work=rows[-2],
                temporary=rows[-1],
                point=aligned_zeros(point),
                failure=np.zeros(FAILURE_WORDS, np.int64),
            )
            for number, rows in enumerate(self.new_scratch(previous_end + 2))
        ]

    def current(self) -> Floats:
        """The tiles that compiled code knows as ``x``."""
        return self.spare if self.swapped else self.x

    def current_attached(self) -> Floats:
        return self.spare_attached if self.swapped else self.attached

    def write(self, first: int, x: Floats) -> None:
        """Set the states from particle ``first`` on."""
        write_tiles(self.current(), first, x)

    def states(self, *, copy: bool) -> Floats:
        """The states, one particle after another. Without ``copy`` they may be a view."""
        return read_tiles(self.current(), self.n, copy=copy).reshape(self.n, *self.shape)


def tile_size(components: int) -> int:
    """Long rows spread a loop's fixed cost; short ones keep a wide state in the cache."""
    return 1024 if components == 1 else 512 if components <= 4 else 256 if components <= 16 else 128


def write_tiles(tiles: Floats, first: int, values: Floats) -> None:
    """Fill tiled memory from particle ``first`` on, with one particle's numbers after another's."""
    if tiles.shape[1] == 1 and tiles.flags.c_contiguous:  # tiles of one row lie end to end
        tiles.reshape(-1)[first : first + len(values)] = values.reshape(-1)
    else:
        copy_into_tiles(
            tiles, first, np.ascontiguousarray(values).reshape(len(values), tiles.shape[1])
        )


def read_tiles(tiles: Floats, n: int, *, copy: bool = True) -> Floats:
    """Tiled memory with the shape (n, rows). Without ``copy`` it may be a view."""
    if tiles.shape[1] == 1:
        return np.array(tiles.reshape(-1, 1)[:n], copy=copy)
    values = np.empty((n, tiles.shape[1]))
    copy_from_tiles(tiles, 0, values)
    return values


@kernel
def copy_into_tiles(tiles: Floats, first: int, values: Floats) -> None:
    """``values[i]`` goes to particle ``first + i``."""
    tile, lane = divmod(first, tiles.shape[2])
    for i in range(len(values)):
        for row in range(values.shape[1]):
            tiles[tile, row, lane] = values[i, row]
        tile, lane = _next_lane(tiles, tile, lane)


@kernel
def copy_from_tiles(tiles: Floats, first: int, values: Floats) -> None:
    """``values[i]`` comes from particle ``first + i``."""
    tile, lane = divmod(first, tiles.shape[2])
    for i in range(len(values)):
        for row in range(values.shape[1]):
            values[i, row] = tiles[tile, row, lane]
        tile, lane = _next_lane(tiles, tile, lane)


@inlined
def _next_lane(tiles: Floats, tile: int, lane: int) -> tuple[int, int]:
    return (tile, lane + 1) if lane + 1 < tiles.shape[2] else (tile + 1, 0)


@inlined
def select_tile(worker: Worker, particles: Particles, tile: int) -> None:
    """Point a worker at a tile."""
    size = particles.x.shape[2]
    worker.tile = tile
    worker.moves_members = False
    worker.first = tile * size
    worker.lanes = min(size, particles.n - worker.first)
    worker.x = particles.x[tile]
    worker.local = particles.local[tile]
    worker.attached = particles.attached[tile]
    worker.log_weights = particles.log_weights[worker.first : worker.first + worker.lanes]
