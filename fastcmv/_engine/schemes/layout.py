"""Compile the loops that a scheme calls at the ends of a gap, and allocate its rows."""

from typing import TYPE_CHECKING

import numpy as np
from numba import types

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Slot
from fastcmv._engine.bound_model import redirected
from fastcmv._engine.coefficients import Coefficient
from fastcmv._engine.schemes.bridge import add_bridge
from fastcmv._engine.schemes.state import SHORT_DT, TIME, SchemePath, SchemeRun, Z, prepare_scheme
from fastcmv._engine.schemes.weights import close_gap, open_gap
from fastcmv._measure.particles import Worker
from fastcmv._numba.structs import address_of

if TYPE_CHECKING:
    from fastcmv._engine.assembly import Assembly

_ORDERS = {"picard": 0.0, "trapezoid": 1.0, "order1.5": 1.5, "order2": 2.0}
_TIME = Slot("point", (), TIME)
_RUN, _WORKER = SchemeRun._numba_type_, Worker._numba_type_


def scheme_path(assembly: "Assembly", sensor: Bound) -> SchemePath:
    model, channels = assembly.model, sensor.size
    path = assembly.noisy_path(SchemePath, channels)
    path.prepare_noise, path.prepare = path.prepare, address_of(prepare_scheme, _RUN)
    path.before_move = address_of(open_gap, _RUN, _WORKER)
    path.take_in = address_of(close_gap, _RUN, _WORKER)
    path.name, path.order = assembly.scheme, _ORDERS[assembly.scheme]
    path.inexact = model.names("drift", "x", "t") or model.names("diffusion", "x", "t")
    path.sensor = Coefficient(rows=channels)
    path.sensor_loop = assembly.loop(redirected(sensor, t=_TIME))
    path.kept_row, path.end_row = assembly.rows(channels + 1), assembly.rows(channels)
    assembly.point_size = Z + assembly.parts.components
    if path.order == 2:
        _add_bridge(path, assembly)
    return path


def _add_bridge(path: SchemePath, assembly: "Assembly") -> None:
    parts, channels = assembly.parts, path.sensor.rows
    path.squares, path.ones = np.zeros((3, channels, channels)), np.ones(assembly.tile_size)
    path.first_row, path.nudged_row = assembly.rows(channels), assembly.rows(parts.components)
    path.diffusion = _diffusion(assembly)
    path.directions = path.diffusion.columns
    transition = parts.like_state("transition")
    if isinstance(transition, Bound) and transition.function.names("z"):
        z = Slot("point", parts.state, Z)
        short = redirected(transition, t=_TIME, dt=Slot("point", (), SHORT_DT), z=z)
        path.transition_loop, path.directions = assembly.loop(short), parts.components
    arrays = types.float64[:, ::1], types.float64[::1]
    path.add_bridge = address_of(add_bridge, SchemePath._numba_type_, _WORKER, *arrays)


def _diffusion(assembly: "Assembly") -> Coefficient:
    """Apart from the move's own, which is not evaluated at the end of a gap."""
    part, d = assembly.parts.diffusion(), assembly.parts.components
    if part is None:
        return Coefficient()
    matrix = len(part.shape) == 2
    diffusion = Coefficient(rows=d, columns=part.shape[1] if matrix else d, diagonal=not matrix)
    if isinstance(part, Bound):
        diffusion.varies, diffusion.first = True, assembly.rows(part.size)
        diffusion.loop = assembly.loop(redirected(part, t=_TIME))
    else:
        diffusion.uniform = part.reshape(-1, 1).copy()
    return diffusion
