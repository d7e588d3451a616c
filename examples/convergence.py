"""How many particles, and what step? Three studies of one mean-field filter, and the advice."""

import argparse

import numpy as np

import fastcmv as fc

STEPS = 512


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=40, help="data sets to average over")
    parser.add_argument("--accuracy", type=float, default=0.01)
    parser.add_argument("--save", metavar="PATH", help="save the picture in place of showing it")
    given = parser.parse_args(arguments)

    model = fc.models.LinearGaussian(a=-1, abar=0.5, s1=0.6, s2=0.3, c=1, cbar=-0.2, m0=1)
    paths = [
        fc.simulate(model, 1.0, 1 / STEPS, n_particles=1000, seed=seed).observations
        for seed in range(given.paths)
    ]
    exact = {"exact": lambda data: {"mean": model.exact(data).mean}}
    steps = 1 / np.array([4, 8, 16, 32, 64])
    in_n = fc.studies.convergence_in_particles(model, paths, [16, 64, 256, 1024], seed=1)
    in_dt = fc.studies.convergence_in_step(model, paths, 256, steps, seed=1)
    in_both = fc.studies.convergence_in_both(model, paths, [8, 16, 32, 64, 128], seed=1, **exact)
    advice = fc.studies.advise(model, paths[0].coarsen(64), given.accuracy, seed=1)
    print(in_n, in_dt, in_both, sep="\n\n", end="\n\n")
    print(f"For eight increments and an error of {given.accuracy} in the mean:\n{advice}")

    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
    in_n.plot(axes[0, 0]).set_title("Particles")
    in_dt.plot(axes[0, 1], reference=2).set_title("Step, with additive noise")
    in_both.plot(axes[1, 0]).set_title("Both: dt = T / N")
    ax, times, history = axes[1, 1], in_n.times[1:], in_n.history
    for n, law, twins in zip(in_n.n_particles, history["w1_to_law"], history["w1"], strict=True):
        (line,) = ax.semilogy(times, law[1:], label=f"N = {n}")
        ax.semilogy(times, twins[1:], ":", color=line.get_color())
    ax.set(title="W1 to the law, and to the twins (dotted)", xlabel="t")
    ax.legend()
    if given.save:
        figure.savefig(given.save)
    else:
        plt.show()
    return in_n, in_dt, in_both


if __name__ == "__main__":
    main()
