"""Convolution, with its defaults, against the direct sum on hard kernels and clouds."""

from types import SimpleNamespace

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastcmv as fc
from fastcmv._measure import convolution
from fastcmv._measure.fourier import Twiddles, convolve, transform
from tests.measure.harness import measured

N = 2100  # a few more than the tree would sum exactly
LINE_KERNELS = ["wave", "narrow and odd", "shell", "chirp", "ripple", "cubic", "jump", "zero"]
PLANE_KERNELS = ["alignment", "chemotaxis", "saddle", "wave", "slanting ridge", "ring"]


def on_line(r, p):
    """All the kernels are one function, so that it is compiled once."""
    r = r * p.scale
    if p.kind == 0:
        return -np.sin(r)
    if p.kind == 1:
        return r * np.exp(-((100 * r) ** 2))
    if p.kind == 2:
        return np.exp(-(((r - 2) / 0.02) ** 2))
    if p.kind == 3:
        return np.cos(0.01 * r**2)
    if p.kind == 4:
        return np.exp(-(r**2) / 9) + 0.05 * np.sin(40 * r)
    if p.kind == 5:
        return r**3 - r
    if p.kind == 6:
        return 1.0 * (np.abs(r) < 1)
    return 0.0 * r


def on_plane(r, p):
    a = r[0] * p.scale
    b = r[1] * p.scale
    squared = a**2 + b**2
    if p.kind == 0:
        return -b / (1 + a**2), 1e-9 / (1 + a**2)
    if p.kind == 1:
        return -a / (squared + 0.01), -b / (squared + 0.01)
    if p.kind == 2:
        return a * b * np.exp(-squared), 1e9 * b
    if p.kind == 3:
        return np.sin(a + 2 * b), np.cos(a)
    if p.kind == 4:
        return np.exp(-((5 * (a - 0.7 * b)) ** 2)), a
    return np.exp(-(((np.sqrt(squared) - 2) / 0.05) ** 2)), b


KERNELS = {1: on_line, 2: on_plane}
TERMS = {axes: {"k": fc.Convolution(k)} for axes, k in KERNELS.items()}


def cloud(name, axes, n=N):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(n, axes))
    w = np.ones(n)
    if name == "cauchy":
        x = rng.standard_cauchy(x.shape)
    elif name == "far modes":
        x += 3000 * rng.integers(0, 3, (n, 1))
    elif name == "outliers":
        x[5:8] *= 1e4
    elif name == "uneven":
        w = np.exp(6 * rng.normal(size=n)) * (rng.random(n) < 0.7)
    elif name == "weight in a tail":
        w = np.exp(-40 * (x[:, 0] - 3) ** 2)
    elif name == "clump":
        x[::20] *= 1e-3
    elif name == "atoms":
        x = x[rng.integers(0, 60, n)]
    elif name == "lattice":
        x = rng.integers(0, 7, x.shape) * 0.3
    return x.squeeze(), w / w.sum()


CLOUDS = ["normal", "cauchy", "far modes", "outliers", "uneven", "weight in a tail"]
CLOUDS += ["clump", "atoms", "lattice"]


def assert_within_promise(x, w, kind, scale=1.0, every=1):
    """The rms error is under 1%, both by particle and by weight."""
    params = {"kind": float(kind), "scale": float(scale)}
    found = measured(TERMS[x.ndim], x, w, params=params)["k"][::every]
    lags = x.T[..., ::every, None] - x.T[..., None, :]
    exact = (np.array(KERNELS[x.ndim](lags, SimpleNamespace(**params))) @ w).T
    rounding = 1e-26 * np.max(exact**2, axis=0) + 1e-30 * (exact.ndim == 1)
    for shares in (np.full(len(exact), 1 / len(exact)), w[::every]):
        assert np.all(shares @ (found - exact) ** 2 <= 0.01**2 * (shares @ exact**2) + rounding)


@pytest.mark.parametrize("name", CLOUDS)
def test_kernels_on_the_line(name):
    for kind in range(len(LINE_KERNELS)):
        assert_within_promise(*cloud(name, 1), kind, scale=(1, 23)[(kind + len(name)) % 2])


@pytest.mark.parametrize("name", CLOUDS)
def test_kernels_on_the_plane(name):
    for kind in range(len(PLANE_KERNELS)):
        assert_within_promise(*cloud(name, 2), kind, scale=(1, 10)[(kind + len(name)) % 2])


@pytest.mark.parametrize("size", [1e-200, 1e140])
def test_the_units_do_not_matter(size):
    for axes in (1, 2):
        x, w = cloud("cauchy", axes)
        assert_within_promise(x * size, w, 0, scale=3 / size)


def test_a_ridge_that_joins_modes_thousands_of_its_widths_apart():
    def k(r):
        return r[1] / (1 + 10 * (r[0] - 0.07 * r[1]) ** 2) ** 3

    term = {"k": fc.Convolution(k)}
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(N, 2)) * [0.3, 0.1]
        x[::2] = x[::2] * [100, 10] - [0, 300]
        exact = k(x.T[:, :, None] - x.T[:, None]).mean(axis=1)
        assert np.linalg.norm(measured(term, x)["k"] - exact) < 0.01 * np.linalg.norm(exact)


def test_a_wave_in_step_with_the_first_grid():
    x = np.random.default_rng(2).uniform(0, 1, 1500)
    for cycles in np.linspace(630, 660, 16):  # the grid's 1023 cells span about 1.585
        assert_within_promise(x, np.full(1500, 1 / 1500), 0, scale=2 * np.pi * cycles, every=5)


@pytest.fixture
def grids(monkeypatch):
    """The grid of each Convolution that is built, as its last step left it."""
    made = []
    new_mesh = convolution.new_mesh

    def noting(planner, binning, lags):
        made.append(binning.grid)
        return new_mesh(planner, binning, lags)

    monkeypatch.setattr(convolution, "new_mesh", noting)
    return made


@pytest.mark.parametrize(
    ("name", "axes", "kind", "scale", "most_nodes"),
    [
        ("normal", 1, 0, 1, 4096),
        ("cauchy", 1, 0, 10, 2**18),
        ("normal", 2, 1, 1, 256**2),
        ("normal", 2, 0, 30, 256**2),
    ],
)
def test_a_large_cloud_stays_on_a_grid(grids, name, axes, kind, scale, most_nodes):
    assert_within_promise(*cloud(name, axes, 100_000), kind, scale, every=1999)
    assert grids[0].nodes <= most_nodes
    assert grids[0].n_own_outliers < 1000


def test_a_kernel_that_moves_a_shared_grid_leaves_the_next_one_alone():
    x, w = cloud("cauchy", 1)
    params = {"kind": 0.0, "scale": 30.0}
    broad = {"broad": fc.Convolution(lambda r, t: np.exp(-(r**2) / (1 + t)))}
    alone = measured(broad, x, w, params=params)["broad"]
    assert_array_equal(measured(TERMS[1] | broad, x, w, params=params)["broad"], alone)
    assert_allclose(alone, np.exp(-((x[:, None] - x) ** 2) / 2) @ w, rtol=3e-3)


def test_pieces_checkpoints_and_threads_keep_the_bits(tmp_path):
    n = 20_000
    model = fc.Model(
        drift=lambda m: m.k,
        diffusion=1.0,
        initial=fc.Cloud(cloud("far modes", 1, n)[0]),
        measure=TERMS[1],
        params={"kind": 1.0, "scale": 0.1},
    )
    piece = fc.Observations.from_increments([0.0, 0.0], dt=0.25)
    whole = fc.run_filter(model, fc.Observations.from_increments([0.0] * 4, dt=0.25), n, seed=1)
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        live = fc.Filter(model, n, seed=1)
        live.update(piece)
        live.save(tmp_path / "saved.npz")
        last = fc.Filter.load(tmp_path / "saved.npz", model).update(piece)
    finally:
        numba.set_num_threads(threads)
    assert_array_equal(last.final.x, whole.final.x)


@pytest.mark.parametrize("size", [4, 8, 1024, 4096])
def test_the_fft_convolves_as_numpy_does(size):
    signal, other = np.random.default_rng(size).normal(size=(2, 2, size))
    spectra = [np.fft.fft(real + 1j * imaginary) for real, imaginary in (signal, other)]
    twiddles = Twiddles(real=np.zeros(size), imaginary=np.zeros(size))
    transform(*other, twiddles)
    convolve(*signal, other, twiddles)
    assert_allclose(signal[0] + 1j * signal[1], np.fft.ifft(spectra[0] * spectra[1]), atol=1e-11)
