"""Filter a mean-field model with a million particles, and print the exact answer beside it."""

import argparse
import time

import fastcmv as fc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=1_000_000)
    parser.add_argument("--save", metavar="PATH", help="draw the estimate and the truth")
    options = parser.parse_args()

    model = fc.Model(
        drift=lambda x, m, p: -p.theta * x + p.coupling * m.mean,
        diffusion=0.6,
        common_diffusion=0.3,
        sensor=lambda x, m: x - 0.2 * m.mean,
        initial=1.0,
        measure={"mean": fc.Mean()},
        params={"theta": 1.0, "coupling": 0.5},
    )
    print("Compiling (only the first run on a machine takes long) ...")
    truth = fc.simulate(model, t_end=1.0, dt=0.01, seed=1)
    began = time.perf_counter()
    result = fc.run_filter(model, truth.observations, options.particles, seed=2)
    seconds = time.perf_counter() - began

    linear = fc.models.LinearGaussian(a=-1.0, abar=0.5, s1=0.6, s2=0.3, cbar=-0.2, m0=1.0)
    exact = linear.exact(truth.observations)
    print(f"{options.particles:,} particles, 100 steps, {seconds:.2f} s\n")
    print(f"{'t':>4} {'mean':>9} {'exact':>9} {'variance':>10} {'exact':>9}")
    for row in range(20, 101, 20):
        means = f"{result.mean[row]:9.4f} {exact.mean[row]:9.4f}"
        print(f"{result.times[row]:4.1f} {means} {result.var[row]:10.4f} {exact.var[row]:9.4f}")
    print(f"\nlog-likelihood {result.log_likelihood:.4f}, exact {exact.log_likelihood:.4f}")
    if options.save:
        result.plot(truth=truth.signal).figure.savefig(options.save)


if __name__ == "__main__":
    main()
