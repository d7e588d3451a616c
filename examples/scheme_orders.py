"""How fast each scheme's error falls as the gaps between observations shrink.

Every run moves the same particles along the same fine paths, with no resampling, so the runs differ
only in their weights. That keeps Monte Carlo error below the error of the schemes.
"""

import argparse

import numpy as np
from scipy import stats

import fastcmv as fc

ORDERS = {"picard": 1, "trapezoid": 1, "order1.5": 1.5, "order2": 2}
MODEL = fc.Model(
    transition=lambda x, z, dt: np.exp(-dt) * x + np.sqrt(-np.expm1(-2 * dt) / 2) * z,
    sensor=lambda x: 2 * np.sin(x),
    initial=stats.norm(1.0, 0.6),
)
GAPS = np.array([2, 4, 8, 16, 32])
FINE = 1024  # increments in the record
FINEST = 128  # gaps of the reference, and steps of every run


def errors_on_one_path(n_particles, seed):
    """Of the log-mass at t = 1, with a row for each scheme and a column for each of GAPS."""
    record = fc.simulate(MODEL, t_end=1.0, dt=1 / FINE, seed=seed).observations

    def log_mass(scheme, gaps):
        coarse = record.coarsen(FINE // gaps)
        options = {"dt": 1 / FINEST, "seed": seed, "resample": None, "scheme": scheme}
        return fc.run_filter(MODEL, coarse, n_particles, **options).log_mass[-1]

    found = [[log_mass(scheme, gaps) for gaps in GAPS] for scheme in ORDERS]
    return np.subtract(found, log_mass("order2", FINEST))


def draw(errors):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(7, 5), layout="constrained")
    for (scheme, order), error in zip(ORDERS.items(), errors, strict=True):
        (dots,) = ax.loglog(1 / GAPS, error, "o", label=f"{scheme} (line: order {order})")
        scale = np.exp(np.mean(np.log(error * GAPS**order)))
        ax.loglog(1 / GAPS, scale / GAPS**order, color=dots.get_color(), lw=1)
    ax.set_xticks(1 / GAPS, [f"1/{gaps}" for gaps in GAPS])
    ax.set_xticks([], minor=True)
    ax.set(xlabel="gap between observations", ylabel="RMS error of the log-mass")
    ax.legend()
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=50_000)
    parser.add_argument("--paths", type=int, default=24)
    parser.add_argument("--save", metavar="PATH", help="write the picture here")
    given = parser.parse_args(argv)

    each = [errors_on_one_path(given.particles, seed) for seed in range(given.paths)]
    errors = np.sqrt(np.mean(np.square(each), axis=0))
    for scheme, error in zip(ORDERS, errors, strict=True):
        order = -np.polyfit(np.log(GAPS), np.log(error), 1)[0]
        print(f"{scheme:10} order {order:.2f}, error {error[-1]:.1e} with {GAPS[-1]} gaps")
    figure = draw(errors)
    if given.save:
        figure.savefig(given.save, dpi=110)
    else:
        import matplotlib.pyplot as plt

        plt.show()
    return errors


if __name__ == "__main__":
    main()
