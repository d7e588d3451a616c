"""Places on the Earth, as latitude and longitude in degrees. Lengths are in km."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from fastcmv._data.numbers import as_floats
from fastcmv._numba.arrays import Floats
from fastcmv.clusters._events import name_rows

EARTH_RADIUS = 6371.0
_REACH = 7.0  # in widths; a kernel has 2e-11 of its mass further out
_NODES = 16  # of Gauss-Legendre quadrature over that reach, along each axis; the cost is the square
_MARGIN = 0.01  # around a catalogue, as a share of a side, so that no event lies on an edge


def checked_places(places: Any, name: str) -> Floats:
    """``places`` as an array whose last axis is latitude and longitude."""
    array = as_floats(places, name)
    if array.shape[-1:] != (2,):
        raise ValueError(f"{name} must be latitudes and longitudes, but has shape {array.shape}")
    if (rows := np.flatnonzero(np.abs(array[..., 0]) > 90)).size:
        raise ValueError(
            f"{name} has a latitude beyond 90 degrees in {name_rows(rows)}; latitude comes first"
        )
    return array


def in_space(places: Floats) -> Floats:
    """Cartesian coordinates, from the Earth's centre."""
    north = np.radians(places[..., 0])
    east = np.radians(places[..., 1])
    ring = np.cos(north)
    return EARTH_RADIUS * np.stack(
        [ring * np.cos(east), ring * np.sin(east), np.sin(north)], axis=-1
    )


def distance(a: Any, b: Any) -> Floats:
    """Kilometres along the surface from ``a`` to ``b``, (latitude, longitude). They broadcast."""
    first = in_space(checked_places(a, "a"))
    second = in_space(checked_places(b, "b"))
    # Unlike the arc cosine, this form is accurate both for near places and for opposite ones.
    apart = np.linalg.norm(first - second, axis=-1)
    together = np.linalg.norm(first + second, axis=-1)
    return 2 * EARTH_RADIUS * np.arctan2(apart, together)


def kernel_area(width: float) -> float:
    """The integral over the sphere of exp(-chord² / (2 width²))."""
    return -2 * math.pi * width**2 * math.expm1(-2 * (EARTH_RADIUS / width) ** 2)


def draw_near(rng: Any, place: Floats, width: float) -> Floats:
    """A place drawn from that kernel, under which the squared chord is a cut exponential."""
    half_chord_squared = -math.log1p(rng.random() * math.expm1(-2 * (EARTH_RADIUS / width) ** 2))
    cosine = 1 - half_chord_squared * (width / EARTH_RADIUS) ** 2
    centre = in_space(place) / EARTH_RADIUS
    aside = rng.normal(size=3)
    # A direction along the surface, uniform because the normal law is isotropic.
    aside -= (aside @ centre) * centre
    x, y, z = cosine * centre + math.sqrt(max(1 - cosine**2, 0) / (aside @ aside)) * aside
    return np.degrees([math.atan2(z, math.hypot(x, y)), math.atan2(y, x)])


@dataclasses.dataclass(frozen=True)
class Region:
    """The box that a catalogue covers. It runs east from ``west``, across the date line too.

    ``south``, ``north``, ``west`` and ``east`` are its sides, in degrees.
    """

    south: float
    north: float
    west: float
    east: float

    def __post_init__(self) -> None:
        if not (-90 <= self.south < self.north <= 90 and 0 < abs(self.east - self.west) <= 360):
            raise ValueError(
                f"a region needs -90 <= south < north <= 90 and two longitudes: {self}"
            )

    @classmethod
    def around(cls, places: Any) -> Self:
        """The smallest box that holds these places, with a margin of 1%."""
        latitudes, longitudes = checked_places(places, "marks").reshape(-1, 2).T
        if not len(latitudes):
            raise ValueError("there are no events to draw a region around; give region=")
        # The box leaves out the widest gap between longitudes.
        ring = np.sort((longitudes + 180) % 360 - 180)
        gaps = np.diff(ring, prepend=ring[-1] - 360)
        west = ring[gaps.argmax()]
        span = 360 - gaps.max()
        up = _MARGIN * max(np.ptp(latitudes), 1)
        across = _MARGIN * max(span, 1)
        south = max(latitudes.min() - up, -90)
        north = min(latitudes.max() + up, 90)
        sides = (west - across, west + span + across) if span + 2 * across < 360 else (-180, 180)
        return cls(*map(float, (south, north, *sides)))

    @property
    def span(self) -> float:
        """In degrees of longitude."""
        return (self.east - self.west) % 360 or 360.0

    def east_of_edge(self, longitudes: Floats) -> Floats:
        """The degrees from the western side to each of ``longitudes``, going east."""
        return (longitudes - self.west) % 360

    def contains(self, places: Floats) -> Any:
        """Whether each of ``places`` is inside."""
        between = (places[..., 0] >= self.south) & (places[..., 0] <= self.north)
        return between & (self.east_of_edge(places[..., 1]) <= self.span)

    def kernel_share(self, places: Floats, width: float) -> Floats:
        """The share of the kernel of ``width`` around each of ``places`` that falls inside."""
        latitudes = np.radians(places[:, 0])
        offsets = np.radians(self.east_of_edge(places[:, 1]))
        # Angles to the western and eastern sides, and to the southern and northern ends.
        to_sides = np.array([offsets, math.radians(self.span) - offsets])
        to_ends = np.radians([[self.south], [self.north]]) - latitudes
        reach = 2 * math.asin(min(_REACH * width / (2 * EARTH_RADIUS), 1))
        # Only a place within reach of an edge needs the integral.
        clear = np.cos(latitudes) * np.sin(np.minimum(to_sides.min(axis=0), math.pi / 2))
        near = np.minimum(np.abs(to_ends).min(axis=0), clear) < reach
        share = np.ones(len(places))
        if near.any():
            to_ends = to_ends[:, near].clip(-reach, reach)
            share[near] = _integrate(latitudes[near], to_ends, to_sides[:, near], width)
        return share


# Gauss-Legendre quadrature on the interval from 0 to 1.
_POINTS, _WEIGHTS = (np.polynomial.legendre.leggauss(_NODES) + np.array([[1], [0]])) / 2


def _integrate(latitudes: Floats, to_ends: Floats, to_sides: Floats, width: float) -> Floats:
    """The share of each kernel in the box, by quadrature north and south of its centre.

    All angles are in radians.
    """
    sharpness = 2 * (EARTH_RADIUS / width) ** 2
    total = np.zeros(len(latitudes))
    for to_end in to_ends:
        for point, weight in zip(_POINTS, _WEIGHTS, strict=True):
            ring = np.cos(latitudes + point * to_end)
            along = _along_parallel(sharpness * ring * np.cos(latitudes), to_sides).sum(axis=0)
            height = np.exp(-sharpness * np.sin(point * to_end / 2) ** 2)
            total += weight * np.abs(to_end) * ring * height * along
    return total * EARTH_RADIUS**2 / kernel_area(width)


def _along_parallel(sharpness: Floats, angles: Floats) -> Floats:
    """The integral of exp(-sharpness sin²(a / 2)) from 0 to each angle, which is at most 2π."""
    reach = 2 * np.arcsin(_REACH / np.sqrt(np.maximum(2 * sharpness, _REACH**2)))
    stops = np.minimum([*np.minimum(angles, 2 * math.pi - angles), reach], reach)
    heights = np.exp(-sharpness[:, None] * np.sin(stops[..., None] * _POINTS / 2) ** 2)
    *short, half_turn = stops * (heights @ _WEIGHTS)
    return np.where(angles <= math.pi, short, 2 * half_turn - np.array(short))
