"""The two standard workloads, written four ways.

Both start every particle at 1, take dt = 0.01, never resample, and work in float64.
  linear:    drift -x + 0.5 mean, diffusion 0.6, common diffusion 0.3, sensor x - 0.2 mean
  kuramoto:  drift 2 (E[sin] cos x - E[cos] sin x), diffusion 1, sensor sin x
Each peer maps a workload's name to run(n, increments), which returns the final weighted mean of
x (linear) or of cos x (kuramoto).
"""

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from . import Unavailable

DT = 0.01
Run = Callable[[int, np.ndarray], float]


def equations(workload: str, xp: Any) -> tuple[Any, Any]:
    """The step (x, z, dy, m0, m1) -> (x, log-weight gain), and the two averaged functions."""

    def linear(x, z, dy, m0, m1):
        h = x - 0.2 * m0
        moved = x + (0.5 * m0 - x) * DT + 0.6 * DT**0.5 * z + 0.3 * (dy - h * DT)
        return moved, h * (dy - 0.5 * h * DT)

    def kuramoto(x, z, dy, m0, m1):
        h = xp.sin(x)
        return x + 2.0 * (m1 * xp.cos(x) - m0 * h) * DT + DT**0.5 * z, h * (dy - 0.5 * h * DT)

    if workload == "linear":
        return linear, lambda x: (x, x * x)
    return kuramoto, lambda x: (xp.cos(x), xp.sin(x))


def systematic_ancestors(xp: Any, weights: Any, u: Any) -> Any:
    """Systematic resampling of normalised weights without a search, in NumPy or in JAX."""
    n = len(weights)
    ends = xp.clip(xp.ceil(xp.cumsum(weights) * n - u), 0, n).astype(int)
    marks = np.bincount(ends, minlength=n + 1) if xp is np else xp.zeros(n + 1, int).at[ends].add(1)
    return xp.minimum(xp.cumsum(marks[:-1]), n - 1)


def with_numpy(workload: str) -> Run:
    step, features = equations(workload, np)

    def run(n, increments):
        rng = np.random.default_rng(7)
        x = np.ones(n)
        log_w = np.zeros(n)
        m = features(1.0)
        for dy in increments:
            x, gain = step(x, rng.standard_normal(n), dy, *m)
            log_w += gain
            w = np.exp(log_w - log_w.max())
            m = [np.einsum("i,i", w, f) / w.sum() for f in features(x)]
        return float(m[0])

    return run


def with_plain_numba(workload: str) -> Run:
    step, features = (numba.njit(f, fastmath=True) for f in equations(workload, np))

    @numba.njit(parallel=True, fastmath=True)
    def run(n, increments):
        x = np.ones(n)
        log_w = np.zeros(n)
        m0, m1 = features(1.0)
        for dy in increments:
            for i in numba.prange(n):
                x[i], gain = step(x[i], np.random.standard_normal(), dy, m0, m1)  # noqa: NPY002
                log_w[i] += gain
            peak = log_w.max()
            total = 0.0
            first = 0.0
            second = 0.0
            for i in numba.prange(n):
                w = np.exp(log_w[i] - peak)
                a, b = features(x[i])
                total += w
                first += w * a
                second += w * b
            m0 = first / total
            m1 = second / total
        return m0

    return run


def with_jax(workload: str) -> Run:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    step, features = equations(workload, jnp)

    def advance(carry, given):
        (x, log_w, m), (key, dy) = carry, given
        x, gain = step(x, jax.random.normal(key, x.shape), dy, *m)
        w = jax.nn.softmax(log_w + gain)
        return (x, log_w + gain, tuple(w @ f for f in features(x))), None

    def scan(n, increments):
        start = (jnp.ones(n), jnp.zeros(n), features(jnp.ones(())))
        keys = jax.random.split(jax.random.key(7), len(increments))
        return jax.lax.scan(advance, start, (keys, increments))[0][2][0]

    compiled = jax.jit(scan, static_argnums=0)
    return lambda n, increments: float(compiled(n, increments))


def with_c(workload: str) -> Run:
    if not shutil.which("gcc"):
        raise Unavailable("needs gcc")
    flags = [
        "-O3",
        "-march=native",
        "-mprefer-vector-width=512",
        "-ffast-math",
        "-fopenmp",
        "-fPIC",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(__file__).with_name("filter.c")
        subprocess.run(["gcc", *flags, "-c", source], cwd=scratch, check=True)
        # linked without -ffast-math, which would switch off the process's subnormals
        link = "gcc -shared -fopenmp filter.o -o filter.so -lmvec -lm"
        subprocess.run(link.split(), cwd=scratch, check=True)
        function = ctypes.CDLL(f"{scratch}/filter.so").run
    long = ctypes.c_long
    real = ctypes.c_double
    function.argtypes = [ctypes.c_int, long, long, np.ctypeslib.ndpointer(float), real, long]
    function.restype = real
    return lambda n, dy: function(workload == "kuramoto", n, len(dy), dy, DT, 7)


PEERS = {"C": with_c, "JAX": with_jax, "NumPy": with_numpy, "plain Numba": with_plain_numba}
