"""Compile a model's coefficients of ``u``, and allocate what its cells need."""

from typing import TYPE_CHECKING

import numpy as np

from fastcmv._compiler.frame import Slot
from fastcmv._data.cells import Cells
from fastcmv._engine.bound_model import redirected
from fastcmv._engine.coefficients import Coefficient, loop_address
from fastcmv._engine.white_noise.state import GROUP, CellPath, CellRun, prepare_cells
from fastcmv._engine.white_noise.weights import take_in_cells, visit_cells
from fastcmv._errors import ModelError
from fastcmv._measure.particles import Worker
from fastcmv._numba.structs import address_of

if TYPE_CHECKING:
    from fastcmv._engine.assembly import Assembly


def cell_path(assembly: "Assembly", cells: Cells, channels: int) -> CellPath:
    if channels != len(cells):
        raise ModelError(
            f"the model has {len(cells)} cells, but the observations have {channels} channels; "
            "give a column of totals for each cell, with NaN for one that is missing"
        )
    model, parts, points = assembly.model, assembly.parts, cells.points.reshape(channels, -1)
    sensor, common, noise = parts.on_cells(channels)
    d, dimensions = parts.components * (common is not None), points.shape[1]
    slots = [Slot("point", cells.points.shape[1:], i * dimensions) for i in range(GROUP)]
    group = tuple(redirected(part, u=u) for part in (sensor, common) if part for u in slots)
    places = channels + 2 * GROUP
    path = CellPath(
        prepare=address_of(prepare_cells, CellRun._numba_type_),
        sensor=Coefficient(rows=model.has("sensor")),
        common=Coefficient(rows=d),
        noise=assembly.coefficient(noise, noise.size),
        rest=np.zeros((noise.size, 1, 1)),
        carry=np.zeros((0, 0, 0)),
        points=points.copy(),
        masses=cells.masses.copy(),
        loop=loop_address(group, assembly.tile_size),
        first_row=assembly.rows(GROUP * (1 + d)),
        shift_row=assembly.rows(d),
        holds=assembly.scheme == "picard",
        cell=np.zeros(places, np.int64),
        **{name: np.zeros(places) for name in ("offset", "slope", "root")},
    )
    path.factors, path.shape = path.noise.uniform.reshape(-1, 1, 1), cells.shape
    if model.has("sensor", "common_diffusion"):
        kinds = CellRun._numba_type_, Worker._numba_type_
        path.before_move = address_of(visit_cells, *kinds)
        path.take_in, path.cost = address_of(take_in_cells, *kinds), channels // GROUP
    assembly.point_size = GROUP * dimensions
    return path
