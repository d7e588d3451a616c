"""Track the Lorenz-63 system, which has no noise of its own, with jitter after resampling.

All three components are seen every 0.25 with noise of variance 2. For this setting and 800
particles, DAPPER publishes an analysis RMSE of 0.28.
"""

import argparse
import warnings

import numpy as np
from scipy import stats

import fastcmv as fc

SD = np.sqrt(2.0)
BURN_IN = 16.0


def flow(x, y, z):
    return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z


def ahead(x, slope, dt):
    return x[0] + dt * slope[0], x[1] + dt * slope[1], x[2] + dt * slope[2]


def runge_kutta(x, dt):
    a = flow(x[0], x[1], x[2])
    b = flow(*ahead(x, a, dt / 2))
    c = flow(*ahead(x, b, dt / 2))
    d = flow(*ahead(x, c, dt))
    return ahead(ahead(ahead(ahead(x, a, dt / 6), b, dt / 3), c, dt / 3), d, dt / 6)


def log_density(x, y):
    normal = fc.logpdf.normal
    return normal(y[0], x[0], SD) + normal(y[1], x[1], SD) + normal(y[2], x[2], SD)


MODEL = fc.Model(
    transition=runge_kutta,
    log_density=log_density,
    sample=lambda x, rng: (rng.normal(x[0], SD), rng.normal(x[1], SD), rng.normal(x[2], SD)),
    initial=stats.norm([1.509, -1.531, 25.46], SD),
)


def rmse(result: fc.Result, truth: fc.Simulation) -> float:
    """The root mean square over the components, averaged over the times after the burn-in."""
    errors = np.sqrt(((result.mean - truth.signal) ** 2).mean(axis=1))
    return float(errors[truth.times > BURN_IN].mean())


def track(truth: fc.Simulation, particles: int, jitter: float) -> fc.Result:
    options = {"dt": 0.01, "ess_threshold": 0.2, "jitter": jitter, "seed": truth.seed}
    with warnings.catch_warnings(action="ignore", category=fc.DegeneracyWarning):
        return fc.run_filter(MODEL, truth.observations, particles, **options)


def main(arguments: list[str] | None = None) -> dict[float, np.ndarray]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=800)
    parser.add_argument("--runs", type=int, default=20, help="each of 1000 samples")
    parser.add_argument("--jitter", type=float, default=0.3, help="the bandwidth")
    parser.add_argument("--save", metavar="PATH", help="draw the end of the first run")
    options = parser.parse_args(arguments)

    times = 0.25 * np.arange(1, 1001)
    truths = [fc.simulate(MODEL, dt=0.01, times=times, seed=seed) for seed in range(options.runs)]
    errors = {}
    print(f"{'jitter':>9} {'median RMSE':>12} {'largest':>8}  runs above 0.31")
    for jitter in (0.0, options.jitter):
        results = [track(truth, options.particles, jitter) for truth in truths]
        each = errors[jitter] = np.array(list(map(rmse, results, truths)))
        above = f"{(each > 0.31).sum()} of {len(each)}"
        print(f"{jitter:9.2f} {np.median(each):12.3f} {each.max():8.3f}  {above}")
    print(f"published {0.28:11.2f}")
    if options.save:
        last, truth = slice(-60, None), truths[0]
        seen = truth.observations.values[last]
        results[0].take(last).plot(truth=truth.signal[last], data=seen).figure.savefig(options.save)
    return errors


if __name__ == "__main__":
    main()
