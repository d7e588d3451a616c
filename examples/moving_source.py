"""Track a faint source that wanders across a noisy image.

Each pixel is a cell of spatial white noise. In one frame the source's peak is weaker than the
noise of a pixel; the filter finds it by pooling pixels and frames.
"""

import argparse

import numpy as np
from scipy import stats

import fastcmv as fc


def brightness(x, u, p):
    return p.peak / (1 + ((x[0] - u[0]) ** 2 + (x[1] - u[1]) ** 2) * p.sharpness)


def source_model(pixels):
    return fc.Model(
        drift=lambda x: (-3 * x[1], 3 * x[0]),  # a vortex carries the source around
        diffusion=(0.15, 0.15),
        sensor=brightness,
        initial=stats.multivariate_normal([0.4, 0.0], 0.2**2),
        params={"peak": 150.0, "sharpness": 100.0},
        cells=fc.Cells.grid([(-1, 1), (-1, 1)], pixels),
    )


def draw(model, truth, result):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 3, figsize=(13, 4.2), layout="constrained")
    frame, track, error = axes
    image = truth.observations.increments[-1].reshape(model.cells.shape)
    frame.imshow(image.T, origin="lower", extent=(-1, 1, -1, 1), cmap="gray")
    frame.plot(*truth.signal[-2], "o", ms=24, mfc="none", mec="C1")
    frame.set(title="The last frame, with the source circled", xlabel="u[0]", ylabel="u[1]")
    track.plot(*truth.signal.T, color="black", lw=1, label="truth")
    track.plot(*result.mean.T, ".", ms=4, label="filter mean")
    track.set(title="The track", xlim=(-1, 1), ylim=(-1, 1), xlabel="x[0]", ylabel="x[1]")
    track.set_aspect("equal")
    track.legend()
    error.semilogy(result.times, np.hypot(*(result.mean - truth.signal).T), ".", label="actual")
    error.semilogy(result.times, np.sqrt(result.var.sum(axis=1)), label="the filter's own")
    error.set(title="Distance from the source", xlabel="t")
    error.legend()
    for ax in (frame, track):
        ax.locator_params(nbins=4)
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=64, help="along each side")
    parser.add_argument("--particles", type=int, default=10_000)
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--save", metavar="PATH", help="write the picture here")
    given = parser.parse_args(argv)

    model = source_model(given.pixels)
    truth = fc.simulate(model, t_end=0.01 * given.frames, dt=0.01, seed=1)
    result = fc.run_filter(model, truth.observations, given.particles, seed=2)
    error = np.sqrt(np.mean(np.sum((result.mean - truth.signal)[1:] ** 2, axis=1)))
    claimed = np.sqrt(np.mean(result.var[1:].sum(axis=1)))
    print(f"RMS distance from the source: {error:.4f} (the filter expects {claimed:.4f})")
    print(f"One pixel is {2 / given.pixels:.4f} wide")
    figure = draw(model, truth, result)
    if given.save:
        figure.savefig(given.save, dpi=110)
    else:
        import matplotlib.pyplot as plt

        plt.show()
    return error, claimed


if __name__ == "__main__":
    main()
