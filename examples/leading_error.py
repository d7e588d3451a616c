"""Predict the error of Picard's filter on one path, and compare it with the error itself."""

import argparse

import numpy as np

import fastcmv as fc

FINE = 4096


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=200_000)
    parser.add_argument("--gaps", type=int, default=64, choices=[2**i for i in range(2, 10)])
    parser.add_argument("--save", metavar="PATH")
    options = parser.parse_args(arguments)

    a, sigma, c, stride = -0.7, 0.9, 1.2, FINE // options.gaps
    model = fc.Model(
        drift=lambda x: a * x,
        diffusion=sigma,
        sensor=lambda x: c * x,
        initial=lambda rng, n: rng.normal(1.0, 0.4**0.5, n),
    )
    fine = fc.simulate(model, t_end=1.0, dt=1 / FINE, seed=3).observations
    coarse = fine.coarsen(stride)

    def picard(path):
        """With exact moves and no particles: a Kalman recursion."""
        dt = path.times[1]
        rate, s1 = np.expm1(a * dt) / dt, sigma * np.sqrt(np.expm1(2 * a * dt) / (2 * a * dt))
        return fc.models.LinearGaussian(a=rate, s1=s1, c=c, m0=1.0, p0=0.4).exact(path).mean

    actual = (picard(fine)[::stride] - picard(coarse)) * options.gaps
    known = fc.studies.leading_error(model, coarse, options.particles, seed=1)
    bare = fc.Observations.from_increments(coarse.increments, coarse.times)
    guessed = fc.studies.leading_error(model, bare, options.particles, seed=1)
    print(f"actual: {actual[-1]:.3f}\nwith the integrals of Y: {known}\nwithout: {guessed}")

    ax = guessed.plot(label="predicted from the increments alone")
    known.plot(ax, label="predicted with the integrals of Y")
    ax.plot(coarse.times, actual, "k.", label="actual")
    ax.legend()
    if options.save:
        ax.figure.savefig(options.save)
    else:
        import matplotlib.pyplot as plt

        plt.show()
    return actual, known.mean


if __name__ == "__main__":
    main()
