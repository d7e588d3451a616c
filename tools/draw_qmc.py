"""Draw the README's picture of error against seconds. Needs the extras "plot" and "bench".

PYTHONPATH=. python tools/draw_qmc.py docs/images/qmc.png
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

from asv_benchmarks.benchmarks.workloads import Unavailable, qmc

SIZES = [2**power for power in range(8, 20, 2)]
ERRORS = np.array([1e-2, 1e-6])  # the ends of the extrapolated lines


def main(path: str) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for label, is_quasi in (("fastcmv, qmc=True", True), ("fastcmv", False)):
        errors, seconds = zip(*(qmc.error_and_seconds(n, is_quasi) for n in SIZES), strict=True)
        axes.loglog(seconds, errors, "o-", label=label)
    for peer, colour in (("plain", "C1"), ("C", "C2"), ("JAX", "C3")):
        try:
            seconds = qmc.seconds_to_reach(ERRORS, peer)
        except (Unavailable, ImportError) as reason:
            print(f"{peer} is left out: {reason}")
            continue
        name = "fastcmv" if peer == "plain" else peer
        axes.loglog(seconds, ERRORS, "--", color=colour, label=f"{name}, extrapolated")
    axes.set(xlabel="seconds for 100 steps", ylabel="error of the filter's mean")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
