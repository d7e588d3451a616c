"""A user's function of one particle, evaluated at every point of an array."""

import inspect
from collections.abc import Callable
from typing import Any

from fastcmv._compiler.binding import bind
from fastcmv._compiler.copying import python_function
from fastcmv._compiler.frame import Scope, Slot, TileLoop
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.loops import naming_the_function, tile_loop
from fastcmv._data.numbers import as_floats, read_only
from fastcmv._errors import ModelError
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct


class _Evaluation(Struct):
    loop: TileLoop


@kernel
def _fill_local(particles: Particles, evaluation: _Evaluation) -> None:
    """Evaluate the loop on every tile, into ``particles.local``."""
    worker = particles.workers[0]
    for tile in range(len(particles.x)):
        select_tile(worker, particles, tile)
        evaluation.loop(worker, worker.local)


def evaluate(f: Callable[..., Any], x: Floats) -> Floats:
    """``f`` at each row of ``x``, which it takes as ``x`` or else as its first argument.

    A function that cannot be compiled, such as one that reads a Python object, runs in Python.
    """
    python = python_function(f)
    names = [*inspect.signature(python).parameters] if python else []
    name = "x" if "x" in names or not names else names[0]
    try:
        bound = bind(UserFunction("f", f, [name]), {name: Slot("x", x.shape[1:])}, lambda _: x[0])
    except ModelError:
        by_name = name in names[1:]
        return as_floats([f(x=row) if by_name else f(row) for row in read_only(x.view())], "f(x)")
    particles = Particles(len(x), x.shape[1:])
    particles.write(0, x)
    particles.scope = Scope(explains=True)
    particles.local = particles.new_rows(bound.size)
    particles.add_workers(scratch=0, z=0, previous=0, point=0)
    with naming_the_function(particles.workers):
        _fill_local(particles, _Evaluation(loop=tile_loop((bound,), particles.tile_size)))
    return particles.local.swapaxes(1, 2).reshape(-1, *bound.shape)[: len(x)]
