"""The weights of each scheme on a coarsened path, with exact moves and no resampling.

NumPy is given the sensor's derivative, which fastcmv finds for itself. The answer is the log-mass.
"""

import functools

import numpy as np

from . import Comparison

GAPS = 32
STRIDE = 16


def coarse_path():
    import fastcmv as fc

    dt = 1 / (GAPS * STRIDE)
    dy = np.random.default_rng(0).normal(dt, np.sqrt(dt), GAPS * STRIDE)
    return fc.Observations.from_increments(dy, dt=dt).coarsen(STRIDE)


def ours(scheme, n):
    import fastcmv as fc

    model = fc.Model(
        transition=lambda x, z, dt: np.exp(-dt) * x + np.sqrt(-np.expm1(-2 * dt) / 2) * z,
        sensor=lambda x: 2 * np.sin(x),
        initial=1.0,
    )
    data = coarse_path()
    options = {"seed": 1, "resample": None, "progress": False}
    return lambda: fc.run_filter(model, data, n, scheme=scheme, **options).log_mass[-1]


def with_numpy(scheme, n):
    data = coarse_path()
    dt = 1 / GAPS
    rows = list(zip(data.increments, data.integrals.dz.flat, data.integrals.s.flat, strict=True))

    def job():
        rng = np.random.default_rng(1)
        x = np.ones(n)
        log_weights = np.zeros(n)
        end = 2 * np.sin(x)
        for dy, dz, s in rows:
            x *= np.exp(-dt)
            x += rng.normal(0, np.sqrt(-np.expm1(-2 * dt) / 2), n)
            start = end
            end = 2 * np.sin(x)
            h = start if scheme == "picard" else (start + end) / 2
            log_weights += h * (dy - dt / 2 * h)
            if scheme == "order2":  # the squared derivative is 4 - h²
                change = end - start
                log_weights += change * (dz - dy / 2 - dt / 24 * change)
                log_weights += (8 - start**2 - end**2) * ((s - dt**2 / 6) / 4)
            weights = np.exp(log_weights - log_weights.max())
            np.average(x, weights=weights)
        return log_weights.max() + np.log(weights.mean())

    return job


def comparison(scheme, n=1_000_000):
    return Comparison(
        f"scheme {scheme}",
        functools.partial(ours, scheme, n),
        {"NumPy": functools.partial(with_numpy, scheme, n)},
        tolerance=5 / np.sqrt(n),
        items=n * GAPS,
    )


COMPARISONS = [comparison(scheme) for scheme in ("picard", "trapezoid", "order2")]
