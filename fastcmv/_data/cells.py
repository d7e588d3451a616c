"""A partition of space, for observations in spatial white noise."""

import math
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_floats, first_row, read_only
from fastcmv._kernels.memory import room_for


class Cells:
    """Cells with a point and a mass each. The data has a column of totals for each cell.

    Over a step of length Δ, cell j totals ``sensor(x, points[j]) * masses[j] * Δ``, plus noise of
    variance ``masses[j] * Δ``. The data must be totals, not averages over the cell.

    >>> Cells([0.25, 0.75], 0.5).masses
    array([0.5, 0.5])

    Args:
        points: shape (n,), so that ``u`` is a number, or (n, dimensions).
        masses: each cell's length, area or other measure. One number serves for all.
        shape: how the cells form an image, in row-major order. The default is (n,).
    """

    def __init__(self, points: Any, masses: Any, shape: Any = None) -> None:
        points = as_floats(points, "points")
        masses = as_floats(masses, "masses")
        if points.ndim not in (1, 2) or not points.size:
            raise ValueError(f"points must have shape (n,) or (n, dimensions), not {points.shape}")
        if masses.shape not in ((), points.shape[:1]):
            raise ValueError(
                f"masses must be one number, or one for each of the {len(points)} points, "
                f"but has shape {masses.shape}"
            )
        self.points = read_only(points.copy())
        self.masses = read_only(np.full(len(points), masses))
        if (bad := ~np.isfinite(points)).any():
            raise ValueError(f"points must be finite, but is not in row {first_row(bad)}")
        if (bad := ~(np.isfinite(self.masses) & (self.masses > 0))).any():
            raise ValueError(
                f"masses must be positive and finite, but is not in row {first_row(bad)}; "
                "leave out a cell of no mass"
            )
        self.shape = (len(points),) if shape is None else _counts(shape)
        if math.prod(self.shape) != len(points):
            raise ValueError(f"shape {self.shape} does not hold the {len(points)} points")

    @classmethod
    def grid(cls, bounds: Any, shape: Any) -> "Cells":
        """Equal cells of an interval ``(low, high)``, or of a box with such a pair for each axis.

        ``shape`` counts the cells along each axis, or along all. Points are midpoints, and masses
        are lengths or areas. In an image, ``u[0]`` grows with the row and ``u[1]`` with the column.

        ``bounds`` is that pair, or the list of them.

        >>> Cells.grid([(0, 1), (0, 3)], (2, 3)).points[1]
        array([0.25, 1.5 ])
        """
        given = as_floats(bounds, "bounds")
        counts = _counts(shape)
        box = np.atleast_2d(given)
        if box.shape[1:] != (2,) or not (np.isfinite(box).all() and (np.diff(box) > 0).all()):
            raise ValueError(
                f"bounds must be a finite (low, high), or one for each axis, not {bounds!r}"
            )
        if len(counts) not in (1, len(box)):
            raise ValueError(f"shape must be one count, or one for each of {len(box)} axes")
        if len(counts) == 1:
            counts *= len(box)
        widths = (box[:, 1] - box[:, 0]) / counts
        n_coordinates = len(box) * math.prod(counts)
        # The indices, the points and two temporary arrays are held at once.
        with room_for(4.0 * n_coordinates, f"a grid of shape {counts}"):
            points = box[:, 0] + (np.indices(counts).reshape(len(box), -1).T + 0.5) * widths
        return cls(points if given.ndim == 2 else points[:, 0], widths.prod(), counts)

    def __len__(self) -> int:
        return len(self.points)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.points, self.masses, self.shape)

    def __repr__(self) -> str:
        return f"Cells({' x '.join(map(str, self.shape))}, total mass {self.masses.sum():.6g})"


def _counts(shape: Any) -> tuple[int, ...]:
    """The number of cells along each axis."""
    counts = np.atleast_1d(as_floats(shape, "shape")).tolist()
    if not counts or not all(isinstance(n, float) and n >= 1 and n.is_integer() for n in counts):
        raise ValueError(f"shape must hold whole numbers of 1 or more, not {shape!r}")
    return tuple(map(int, counts))
