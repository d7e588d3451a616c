"""The experiment of "Particle approximation for a conditional McKean-Vlasov stochastic
differential equation": particles against their own exact paths, for N = 5, 15, ..., 95.

The error e_N is the largest, over time, of the particles' mean squared distance. It falls as 1 / N.
"""

import argparse

import numpy as np

import fastcmv as fc

T = 0.1
SIZES = range(5, 100, 10)
ROWS_HELD = 1_000_000  # of results at one time: about 100 MB


def errors(sizes=SIZES, repeats=100, dt=1e-5, seed=0):
    """The error of each run: a row for each repeat, and a column for each size."""
    model, rng, steps = fc.models.Explicit(), np.random.default_rng(seed), max(1, round(T / dt))
    options = {"model": model, "resample": None, "record": {"error": model.squared_error}}

    def run(n):
        brownian = rng.normal(0, np.sqrt(T / steps), steps)
        observations = fc.Observations.from_increments(brownian, dt=T / steps)
        return options | {
            "observations": observations,
            "n_particles": n,
            "seed": rng.integers(2**63),
        }

    each, at_once, found = np.repeat(sizes, repeats), max(1, ROWS_HELD // steps), []
    for first in range(0, len(each), at_once):
        runs = map(run, each[first : first + at_once])
        found += [result.records["error"].max() for result in fc.run_many(runs)]
    return np.reshape(found, (len(sizes), repeats)).T


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--dt", type=float, default=1e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", metavar="PATH", help="draw the errors, and save the picture")
    given = parser.parse_args(arguments)
    if given.repeats < 2 or not given.dt > 0:
        parser.error("--repeats must be 2 or more, and --dt positive")

    found = errors(SIZES, given.repeats, given.dt, given.seed)
    mean, spread = found.mean(axis=0), found.std(axis=0, ddof=1) / np.sqrt(len(found))
    slope = fc.studies.fit_slope(SIZES, found)
    print("  N       e_N   standard error")
    for row in zip(SIZES, mean, spread, strict=True):
        print("{:3d}  {:.2e}   {:.1e}".format(*row))
    print(f"slope, with its 95% interval: {slope}")
    if given.save:
        import matplotlib.pyplot as plt

        figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
        ax.errorbar(SIZES, mean, spread, fmt="o", capsize=3, label=f"slope {slope}")
        ax.loglog(SIZES, np.mean(mean * SIZES) / np.array(SIZES), "--", label="1 / N")
        ax.set(xlabel="particles", ylabel="$e_N$")
        ax.legend()
        figure.savefig(given.save)
    return mean, slope


if __name__ == "__main__":
    main()
