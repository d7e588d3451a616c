"""Models that depend on ranks, kernels and conditional means, against NumPy, SciPy and JAX.

Every side starts from the same cloud and returns one statistic of the last, usually a variance.
"""

import functools

import numpy as np

from . import Comparison

STEPS = 50
DT = 0.01
MILLION = 10**6
PAIRED = 10**4
CROWD = 10**5
BINS = 4096
BANDWIDTH = 0.06


def _start(n, *shape):
    return np.random.default_rng(0).standard_normal((n, *shape))


def _ours(n, shape, **parts):
    import fastcmv as fc

    model = fc.Model(initial=fc.Cloud(_start(n, *shape)), **parts)
    clock = fc.Observations.from_increments([0.0], dt=STEPS * DT)
    return lambda: np.ravel(fc.run_filter(model, clock, n, dt=DT, seed=1).var[-1])[0]


def _euler(n, drift):
    start = _start(n)

    def job():
        rng = np.random.Generator(np.random.SFC64(1))
        x = start.copy()
        z = np.empty(n, np.float32)
        for _ in range(STEPS):
            x += drift(x)
            rng.standard_normal(out=z, dtype=np.float32)
            z *= DT**0.5
            x += z
        return x.var()

    return job


def ranked(n=MILLION):
    import fastcmv as fc

    return _ours(n, (), drift=lambda m: 1 - 2 * m.rank, diffusion=1.0, measure={"rank": fc.Rank()})


def rank_numpy(n=MILLION):
    moves = DT * (1 - 2 * np.arange(1, n + 1) / n)
    out = np.empty(n)

    def drift(x):
        out[np.argsort(x)] = moves
        return out

    return _euler(n, drift)


def _attraction(r):
    return -4 * r * np.exp(-(r**2) / 2)


def convolution(n=MILLION):
    import fastcmv as fc

    measure = {"pull": fc.Convolution(_attraction)}
    return _ours(n, (), drift=lambda m: m.pull, diffusion=1.0, measure=measure)


def _locate(x, low, spacing):
    place = x - low
    place *= 1 / spacing
    cell = place.astype(np.intp)
    place -= cell
    return cell, place


def _bin(cell, upper, whole, nodes):
    """Linear binning, where ``upper`` is the part of ``whole`` that goes to the next node."""
    moved = np.bincount(cell, upper, nodes)
    masses = np.bincount(cell, whole, nodes) - moved
    masses[1:] += moved[:-1]
    return masses


def _interpolate(field, cell, fraction):
    out = np.diff(field).take(cell)
    out *= fraction
    out += field.take(cell)
    return out


def convolution_scipy(n=MILLION):
    from scipy.signal import fftconvolve

    def drift(x):
        low = x.min()
        spacing = (x.max() - low) / (BINS - 2)
        cell, fraction = _locate(x, low, spacing)
        table = _attraction(spacing * np.arange(1 - BINS, BINS)) * (DT / n)
        field = fftconvolve(table, _bin(cell, fraction, None, BINS), "valid")
        return _interpolate(field, cell, fraction)

    return _euler(n, drift)


def _chemotaxis(r):
    softened = r[0] ** 2 + r[1] ** 2 + 0.01
    return -r[0] / softened, -r[1] / softened


def keller_segel(n=CROWD, bins=None):
    import fastcmv as fc

    measure = {"pull": fc.Convolution(_chemotaxis, bins)}
    return _ours(n, (2,), drift=lambda m: m.pull, diffusion=(1.0, 1.0), measure=measure)


def _kuramoto(n, force, term):
    """Unwrapped phases with Lorentzian frequencies, as they lie at t = 20. Gives the coherence."""
    import fastcmv as fc

    frequencies = np.tan(np.pi * ((np.arange(n) + 0.5) / n - 0.5))
    locking = 3 * 3**-0.5  # the coupling times the steady coherence
    drifting = 20 * np.sign(frequencies) * np.sqrt(np.maximum(frequencies**2 - locking**2, 0))
    phases = np.arcsin(np.clip(frequencies / locking, -1, 1)) + drifting
    start = fc.Cloud(np.c_[phases, frequencies])
    model = fc.Model(drift=force, initial=start, measure={"term": term})
    clock = fc.Observations.from_increments([0.0], dt=STEPS * DT)
    return lambda: abs(
        np.exp(1j * fc.run_filter(model, clock, n, dt=DT, seed=1).final.x[:, 0]).mean()
    )


def kuramoto(n=CROWD):
    import fastcmv as fc

    term = fc.Convolution(lambda r: -np.sin(r), of=lambda x: x[0])
    return _kuramoto(n, lambda x, m: (x[1] + 3 * m.term, 0.0), term)


def kuramoto_by_means(n=CROWD):
    """The same force from two means, which no general method can match: a bound, not a rival."""
    import fastcmv as fc

    def force(x, m):
        return x[1] + 3 * (m.term[1] * np.cos(x[0]) - m.term[0] * np.sin(x[0])), 0.0

    return _kuramoto(n, force, fc.Mean(lambda x: (np.cos(x[0]), np.sin(x[0]))))


def conditional_mean(n=MILLION):
    import fastcmv as fc

    measure = {"v": fc.ConditionalMean(lambda x: np.exp(2 * x[1]), lambda x: x[0], BANDWIDTH)}
    return _ours(
        n,
        (2,),
        drift=lambda x: (0.0, -x[1]),
        diffusion=lambda x, m: (np.exp(x[1]) / np.sqrt(m.v), 0.5),
        measure=measure,
    )


def conditional_mean_scipy(n=MILLION):
    from scipy.ndimage import gaussian_filter1d

    start = _start(n, 2).T.copy()
    spacing = BANDWIDTH / 8

    def job():
        rng = np.random.Generator(np.random.SFC64(1))
        x, v = start.copy()
        for _ in range(STEPS):
            f = np.exp(2 * v)
            cell, fraction = _locate(x, x.min(), spacing)
            nodes = cell.max() + 2
            sums = _bin(cell, fraction, None, nodes), _bin(cell, fraction * f, f, nodes)
            weight, total = gaussian_filter1d(np.array(sums), 8, mode="constant")
            f /= _interpolate(total / np.maximum(weight, 1e-300) / DT, cell, fraction)
            z = rng.standard_normal((2, n), dtype=np.float32)
            np.sqrt(f, out=f)
            f *= z[0]
            x += f
            v *= 1 - DT
            z[1] *= 0.5 * DT**0.5
            v += z[1]
        return x.var()

    return job


def interaction(n=PAIRED):
    import fastcmv as fc

    measure = {"crowd": fc.Interaction(lambda x, other: np.exp(-((x - other) ** 2) / 2))}
    return _ours(n, (), drift=lambda x, m: -x * m.crowd, measure=measure)


def interaction_jax(n=PAIRED, batch=None):
    import jax

    jax.config.update("jax_enable_x64", True)
    jnp = jax.numpy
    start = _start(n)

    def step(_, x):
        def crowd(here):
            return jnp.exp(-((here - x) ** 2) / 2).mean()

        sums = jax.lax.map(crowd, x, batch_size=batch) if batch else jax.vmap(crowd)(x)
        return x - DT * x * sums

    run = jax.jit(lambda x: jax.lax.fori_loop(0, STEPS, step, x).var())
    return lambda: float(run(start))


_NOISY = {"tolerance": 0.01, "items": MILLION * STEPS}
COMPARISONS = [
    Comparison("Rank, N = 10^6", ranked, {"NumPy": rank_numpy}, **_NOISY),
    Comparison("Convolution, N = 10^6", convolution, {"SciPy": convolution_scipy}, **_NOISY),
    Comparison(
        "Keller-Segel, N = 10^5",
        keller_segel,
        {"bins=256": functools.partial(keller_segel, bins=256)},
        tolerance=0.01,
        items=CROWD * STEPS,
    ),
    Comparison(
        "Kuramoto by Convolution, N = 10^5",
        kuramoto,
        {"two means": kuramoto_by_means},
        tolerance=0.002,
        items=CROWD * STEPS,
    ),
    Comparison(
        "ConditionalMean, N = 10^6", conditional_mean, {"SciPy": conditional_mean_scipy}, **_NOISY
    ),
    Comparison(
        "Interaction, N = 10^4",
        interaction,
        {"JAX": interaction_jax, "JAX in batches": functools.partial(interaction_jax, batch=100)},
        tolerance=1e-10,
        items=PAIRED**2 * STEPS,
    ),
]
