"""Draw docs/images/two-laws.png: the filter of one watched member, beside its population."""

from pathlib import Path

import matplotlib.pyplot as plt
from scipy import stats

import fastcmv as fc

LEVELS = [0.05, 0.95]
TARGET = Path(__file__).parents[1] / "docs" / "images" / "two-laws.png"


def main() -> None:
    model = fc.Model(
        drift=lambda x, m: 0.5 * (m.mean - x),
        diffusion=1.0,
        sensor=lambda x: 8 * x,
        initial=stats.norm(),
        population={"mean": fc.Mean(), "band": fc.Quantile(LEVELS)},
    )
    truth = fc.simulate(model, 10.0, 0.01, seed=3, record={"band": fc.Quantile(LEVELS)})
    laws = {
        "population=: the crowd, whatever the data": (
            truth.population["mean"],
            truth.population["band"],
        ),
        "measure=: this member, given the data": (truth.law.mean, truth.law.records["band"]),
    }
    figure, ax = plt.subplots(figsize=(7.5, 3.4), layout="constrained")
    for (label, (mean, band)), colour in zip(laws.items(), ["C1", "C0"], strict=True):
        ax.fill_between(truth.times, *band.T, color=colour, alpha=0.25, linewidth=0)
        ax.plot(truth.times, mean, color=colour, label=label)
    ax.plot(truth.times, truth.signal, color="black", linewidth=0.6, label="the member X")
    ax.set(xlabel="t", xlim=(0, 10))
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=8.5)
    figure.savefig(TARGET, dpi=110)


if __name__ == "__main__":
    main()
