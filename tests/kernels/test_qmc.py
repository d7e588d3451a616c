import numba
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import special, stats

from fastcmv._kernels.qmc import grid, lattice
from fastcmv._kernels.qmc.generator import LatticeGenerator
from fastcmv._numba.jit import OPTIONS
from tests.vector_loops import assert_vectorised


def test_the_normal_quantile_is_scipys():
    u = np.r_[(np.arange(2**18) + 0.5) / 2**18, 2.0 ** -np.arange(20, 54), 1 - 2.0**-53]
    z = u.copy()
    lattice.to_normals(z)
    exact = special.ndtri(u)
    assert np.all(np.abs(z / exact - 1) < 4e-9 * (4 * u * (1 - u)) ** -0.25)
    assert abs(np.mean(z[: 2**18] ** 2 - exact[: 2**18] ** 2)) < 1e-9


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        (lattice.to_normals, [np.ones(0)]),
        (grid.add_axis, [np.ones(0, np.uint32), np.ones(0), 0.0, 1.0, 4]),
    ],
)
def test_the_hot_loops_vectorise(kernel, arguments):
    uncached = numba.njit(kernel.py_func, **OPTIONS)
    uncached(*arguments)
    assert_vectorised(uncached)


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**30))
def test_places_get_the_points_of_their_pairs(shift, first):
    arguments = lattice.MULTIPLIERS[0], np.uint64(shift)
    points = np.empty(20)
    paired = np.empty(40)
    lattice.fill_points(points, *arguments, first)
    lattice.fill_paired_points(paired, *arguments, np.arange(40, dtype=np.uint32) + 2 * first)
    words = [(k * int(arguments[0]) + shift) % 2**64 for k in range(first, first + 20)]
    assert points.tolist() == [((word >> 12) + 0.5) / 2**52 for word in words]
    np.testing.assert_array_equal(paired, np.column_stack([points, 1 - points]).ravel())


@pytest.mark.parametrize(("axes", "bits"), [(1, 5), (2, 1), (2, 5), (3, 3), (5, 2), (10, 1)])
def test_the_curve_visits_every_cell_by_steps_to_a_neighbour(axes, bits):
    curve = grid.hilbert_curve(axes, bits)
    assert sorted(curve) == list(range(2 ** (axes * bits)))
    steps = np.diff(np.unravel_index(curve, (2**bits,) * axes))
    assert np.all(np.abs(steps).sum(axis=0) == 1)


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=40))
def test_cells_keep_the_order_of_any_values(values):
    values = np.sort(values)
    centre, width = grid.centre_and_width(values[::-1].copy(), np.empty(values.size))
    assert centre == values[values.size // 2]
    cells = np.zeros(values.size, np.uint32)
    grid.add_axis(cells, values, centre if np.isfinite(centre) else 0.0, width, 2**12)
    assert np.all(np.diff(cells.astype(int)) >= -1)  # float32 may round across an edge
    assert cells.max() < 2**12


@pytest.mark.parametrize(
    ("name", "arguments", "law"),
    [
        ("uniform", (1, 3), stats.uniform(1, 2)),
        ("lognormal", (1, 0.5), stats.lognorm(0.5, scale=np.e)),
        ("exponential", (2,), stats.expon(scale=2)),
        ("laplace", (1, 2), stats.laplace(1, 2)),
        ("logistic", (1, 2), stats.logistic(1, 2)),
        ("standard_cauchy", (), stats.cauchy()),
        ("standard_t", (3,), stats.t(3)),
        ("gamma", (0.5, 2), stats.gamma(0.5, scale=2)),
        ("chisquare", (3,), stats.chi2(3)),
        ("beta", (2, 5), stats.beta(2, 5)),
        ("poisson", (0.7,), stats.poisson(0.7)),
        ("poisson", (0,), stats.poisson(0)),
        ("binomial", (3, 0.8), stats.binom(3, 0.8)),
        ("binomial", (3, 1.0), stats.binom(3, 1.0)),
        ("binomial", (3, 0.0), stats.binom(3, 0.0)),
    ],
)
def test_the_generator_has_one_draw_in_each_stratum_of_the_law(name, arguments, law):
    draws = getattr(LatticeGenerator(1, 0, range(500), 500), name)(*arguments, size=500)
    assert np.abs(np.mean(draws <= draws[:, None], axis=1) - law.cdf(draws)).max() <= 1 / 500
