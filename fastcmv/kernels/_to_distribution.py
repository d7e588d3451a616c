"""The Wasserstein distance from a cloud to a SciPy distribution."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._kernels.checks import LARGEST, check_range, split_location, vector, weights_for
from fastcmv._numba.arrays import Floats
from fastcmv.kernels._distances import wasserstein_1d
from fastcmv.kernels._quadrature import Law, integrate_between, lower_tail

_MAX_ATOMS = 2**24  # of a discrete law, to each side of its median: 128 MiB for each array of them
_LONG_TAIL = 2**12  # atoms, beyond which a tail past the cloud is settled through the mean
_NEGLIGIBLE = 1e-15  # the probability of a discrete tail that is lumped on its first atom


def wasserstein_to_distribution(
    values: ArrayLike, distribution: Any, weights: ArrayLike | None = None
) -> float:
    """W1 = ∫ |F - G| dx from a weighted cloud to a distribution on the line. Python only.

    ``distribution`` is continuous or discrete, and frozen (``scipy.stats.norm(0, 2)``) or of the
    newer kind (``scipy.stats.Normal(mu=0, sigma=2)``). One without a mean is infinitely far away.

    ``values`` are the cloud, and ``weights`` are by default equal.
    """
    x = vector(values, "values")
    check_range(x, "values", -LARGEST, LARGEST, "it must be finite")
    w = weights_for(x.size, weights, "weights")
    with np.errstate(all="ignore"):  # distribution functions overflow harmlessly far out
        law, median = _read(distribution)
        family = getattr(distribution, "dist", distribution)
        if getattr(family, "name", None) == "vonmises":  # its cdf climbs by 1 with every turn
            raise ValueError("distribution is on the circle: use scipy.stats.vonmises_line")
        if hasattr(family, "xk"):  # a table of values
            atoms = family.xk + split_location(distribution)[1]
            return wasserstein_1d(x, atoms, w if w.size else None, family.pk)
        if _is_discrete(distribution, median):
            return _to_lattice(x, w, distribution, median)
        return _to_continuous(x, w, law, median)


def _read(distribution: Any) -> tuple[Law, float]:
    """A distribution of either of SciPy's kinds, and its median."""
    newer = hasattr(distribution, "icdf")
    names = ("cdf", "ccdf", "icdf", "iccdf") if newer else ("cdf", "sf", "ppf", "isf")
    try:
        cdf, sf, ppf, isf = (getattr(distribution, name) for name in names)
        median = ppf(0.5)
    except (AttributeError, TypeError) as error:
        raise ValueError(
            "distribution must be a SciPy distribution on the line with its parameters given, "
            f"such as scipy.stats.gamma(2): {error}"
        ) from None
    if np.ndim(median) or not np.isfinite(median):
        raise ValueError(f"distribution has the median {median}: give it valid, scalar parameters")
    density = getattr(distribution, "pdf", np.zeros_like)  # a discrete one has none
    return Law(cdf, sf, ppf, isf, density, *distribution.support()), float(median)


def _is_discrete(distribution: Any, median: float) -> bool:
    if not (hasattr(distribution, "pmf") and hasattr(distribution, "pdf")):
        return hasattr(distribution, "pmf")
    # The newer kind has both, but the pmf of a transformed continuous law recurses without end.
    around = distribution.pdf(median + np.array([-0.5, 0.0, 0.5]))
    return np.array_equal(around, [0.0, math.inf, 0.0]) and distribution.pmf(median) > 0


def _to_lattice(x: Floats, w: Floats, distribution: Any, median: float) -> float:
    """The law becomes a cloud, with each tail lumped on an end atom."""
    distribution, location = split_location(distribution)
    if location:
        x = x - location
        median = round(median - location)
    law, _ = _read(distribution)
    low = median - _reach(lambda k: law.cdf(median - k), math.inf)
    high = median + _reach(lambda k: law.sf(median + k), max(x.max() - median, _LONG_TAIL))
    atoms = np.arange(low, high + 1)
    masses = distribution.pmf(atoms)
    beyond = max(law.sf(high), 0.0)
    masses[-1] += beyond
    distance = wasserstein_1d(x, atoms, w if w.size else None, masses)
    if beyond > _NEGLIGIBLE:  # the cloud lies below the lump, so the rest adds E (X - high)+
        distance += distribution.mean() - median - masses @ (atoms - median)
    return math.inf if math.isnan(distance) else float(distance)


def _reach(tail: Callable[[int], float], enough: float) -> int:
    """The first power of two at which a tail is negligible, or which is ``enough``."""
    steps = 1
    while tail(steps) > _NEGLIGIBLE and steps < enough:
        steps *= 2
        if steps > _MAX_ATOMS:
            raise ValueError(
                f"distribution spreads over more than {_MAX_ATOMS} whole numbers to one side: "
                "use a continuous approximation, or wasserstein_1d with a sample of it"
            )
    return steps


def _to_continuous(x: Floats, w: Floats, law: Law, median: float) -> float:
    """Each side of the median is counted from its own end, so both tails keep their digits."""
    if w.size:
        order = np.argsort(x)
        x = x[order]
        w = w[order] / w.sum()
        rising = np.cumsum(w)
        falling = np.cumsum(w[::-1])
    else:
        x = np.sort(x)
        rising = falling = np.arange(1, x.size + 1) / x.size
    width = max(float(law.isf(0.25) - law.ppf(0.25)), math.ulp(median))
    lower = _below_median(x, rising, law, median, width)
    return lower + _below_median(-x[::-1], falling, law.mirrored(), -median, width)


def _below_median(x: Floats, reached: Floats, law: Law, median: float, width: float) -> float:
    """∫ |F - G| up to the median, where the cloud's F has ``reached`` a level at each sorted x.

    Between the cuts F - G keeps its sign, so F and G can be integrated apart.
    """
    tail, rest = lower_tail(law, median, width)
    count = np.searchsorted(x, median)
    knots = np.concatenate([[min(tail[-1], x[0])], x[:count], [median]])
    levels = np.concatenate([[0.0], reached[:count]])  # F, from each knot to the next
    cuts = np.unique(np.concatenate([knots[[0, -1]], tail, _sign_changes(knots, levels, law)]))

    steps = np.searchsorted(knots[1:-1], cuts, "right")
    up_to_knot = np.concatenate([[0.0], np.cumsum(levels * np.diff(knots))])
    cloud_areas = np.diff(up_to_knot[steps] + levels[steps] * (cuts - knots[steps]))
    law_areas = integrate_between(law.cdf, cuts, width)
    counted_twice = law_areas[cuts[1:] <= tail[-1]].sum()  # `rest` has it, and more exactly
    return float(np.abs(cloud_areas - law_areas).sum() + (rest - counted_twice))


def _sign_changes(knots: Floats, levels: Floats, law: Law) -> Floats:
    """Points that include every change of sign of F - G.

    Both functions rise, so the ends of a run of steps can show that it holds no change. Halving
    the other runs evaluates G at about √N of the N knots, if the cloud is a sample of the law.
    """
    # The runs still in doubt go from knot `first` to knot `last`, where G is `low` and `high`.
    first = np.array([0])
    last = np.array([levels.size])
    low = law.cdf(knots[first])
    high = law.cdf(knots[last])
    crossings = []
    settled = []  # each run's first knot, and its sign: 0 for one step that G crosses
    while first.size:
        sign = (levels[first] >= high).astype(int) - (levels[last - 1] <= low)
        crossed = (sign == 0) & (last - first == 1)
        halved = (sign == 0) & ~crossed
        settled.append([first[~halved], sign[~halved]])
        # G cannot cross the level 0, at which a Mixture's quantile is NaN in SciPy 1.15.
        if (step := first[crossed & (levels[first] > 0)]).size:
            crossings.append(np.clip(law.ppf(levels[step]), knots[step], knots[step + 1]))
        middle = (first + last)[halved] // 2
        height = law.cdf(knots[middle])
        first = np.append(first[halved], middle)
        last = np.append(middle, last[halved])
        low = np.append(low[halved], height)
        high = np.append(height, high[halved])
    runs = np.hstack(settled)
    start, sign = runs[:, runs[0].argsort()]
    turns = (sign == 0) | (sign != np.roll(sign, 1))
    return np.concatenate([knots[start[turns]], *crossings])
