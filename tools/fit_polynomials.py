"""Regenerate the minimax polynomials of the vector maths. Needs mpmath.

python tools/fit_polynomials.py > fastcmv/_kernels/maths/coefficients.py
"""

from collections.abc import Callable
from itertools import groupby

import mpmath as mp

mp.mp.dps = 50
GRID = 800  # Chebyshev points: more find the peaks of the error better, and take longer
EXCHANGES = 12
Function = Callable[[mp.mpf], mp.mpf]


def remez(f: Function, scale: Function, low: float, high: float, terms: int) -> tuple[list, float]:
    """The polynomial p with the least maximum of |scale (p - f)|, and that maximum.

    Remez's exchange on a grid: solve for an error of equal size and alternating sign at the nodes,
    and move the nodes to the peaks of that error.
    """
    grid = [low + (high - low) * mp.sinpi((i + 0.5) / (2 * GRID)) ** 2 for i in range(GRID)]
    points = [(x, f(x), abs(scale(x))) for x in grid]
    nodes = [points[int(GRID * (i + 0.6) / (terms + 1))] for i in range(terms + 1)]
    for _ in range(EXCHANGES):
        rows = [
            [x**power for power in reversed(range(terms))] + [(-1) ** i / weight]
            for i, (x, _, weight) in enumerate(nodes)
        ]
        *p, _ = mp.lu_solve(rows, [y for _, y, _ in nodes])
        errors = [((mp.polyval(p, x) - y) * weight, (x, y, weight)) for x, y, weight in points]
        runs = groupby(errors, lambda error: error[0] > 0)
        peaks = [max((abs(error), point) for error, point in run) for _, run in runs]
        worst = max(peaks)[0]
        while len(peaks) > terms + 1:
            peaks.pop(0 if peaks[0] < peaks[-1] else -1)
        nodes = [point for _, point in peaks]
    return p, float(worst)


def emit(name: str, formula: str, *problem: object, then: tuple[float, ...] = ()) -> None:
    """Print one polynomial, followed by the exact low-order coefficients in ``then``."""
    p, error = remez(*problem)
    print(f"\n# {formula}; error {error:.1e}\n{name} = (")
    print(*(f"    {float(c)!r}," for c in (*p, *then)), ")", sep="\n")


def odd(name: str, formula: str, f: Function, end: float, terms: int, **options: object) -> None:
    """Fit f(x) = x + x³ p(x²) on [0, end], for relative error."""

    def ratio(z: mp.mpf) -> mp.mpf:
        return f(mp.sqrt(z)) / mp.sqrt(z)

    problem = (lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z), 0, end**2, terms)
    emit(name, formula, *problem, **options)


def exponentials() -> None:
    end = 0.3466  # log(2) / 2
    problem = (lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), -end, end, 10)
    emit("EXP_WEIGHT", "exp r = p(r)", *problem, then=(1,))
    problem = (lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), -end, end, 10)
    emit("EXPM1", "exp r = 1 + r + r² p(r)", *problem)
    odd("SINH", "sinh x = x + x³ p(x²)", mp.sinh, 1, 7)


def logarithms() -> None:
    end = 0.1716  # 3 - 2 sqrt(2)
    odd("ATANH", "atanh s = s + s³ p(s²)", mp.atanh, end, 7)

    def tail(z: mp.mpf) -> mp.mpf:
        return (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2

    emit("ATANH_TAIL", "atanh s = s + s³ / 3 + s⁵ p(s²)", tail, lambda z: z**2, 0, end**2, 7)


def trigonometric() -> None:
    end = 0.85  # more than π / 4: near 1e15 the nearest quadrant is found only roughly
    odd("SIN", "sin r = r p(r²)", mp.sin, end, 6, then=(1,))
    problem = (lambda z: (mp.cos(z**0.5) - 1) / z, lambda z: z / mp.cos(z**0.5), 0, end**2, 6)
    emit("COS", "cos r = p(r²)", *problem, then=(1,))
    odd("ATAN", "atan x = x + x³ p(x²)", mp.atan, 1, 20)


def error_functions() -> None:
    def near(z: mp.mpf) -> mp.mpf:
        return mp.erf(mp.sqrt(z)) / mp.sqrt(z)

    def scaled(u: mp.mpf) -> mp.mpf:
        x = 4 * (u + 0.5) / (0.5 - u)
        return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x) - 1

    emit("ERF", "erf x = x + x p(x²)", lambda z: near(z) - 1, lambda z: 1 / near(z), 0, 1, 12)
    problem = (lambda u: mp.log(mp.erfc(u + 1)), lambda u: mp.erfc(u + 1) + 1e-9, 0, 5, 19)
    emit("LOG_ERFC", "erf x = 1 - exp p(x - 1)", *problem)
    formula = "(1 + 2 x) exp(x²) erfc x = 1 + p(x / (x + 4) - 1 / 2)"
    emit("ERFC", formula, scaled, lambda u: 1, -0.5, 0.375, 22)


def gamma_functions() -> None:
    def between_zeros(u: mp.mpf) -> mp.mpf:
        return mp.loggamma(u + 1.625) / ((u + 0.625) * (u - 0.375))

    def stirling(z: mp.mpf) -> mp.mpf:
        x = 1 / mp.sqrt(z)
        return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)

    problem = (between_zeros, lambda u: 1 / between_zeros(u), -0.875, 0.875, 29)
    emit("LGAMMA", "log Γ(x) = (x - 1) (x - 2) p(x - 1.625)", *problem)
    formula = "log Γ(x) = (x - 1 / 2) log x - x + log(2 π) / 2 + p(1 / x²) / x"
    emit("STIRLING", formula, stirling, mp.sqrt, 0, 7.5**-2, 6)


def normal_quantile() -> None:
    def square(s: mp.mpf) -> mp.mpf:
        return -mp.expm1(5 - (s + 4) ** 2)

    def ratio(s: mp.mpf) -> mp.mpf:
        return mp.sqrt(2 / square(s)) * mp.erfinv(mp.sqrt(square(s)))

    def scale(s: mp.mpf) -> mp.mpf:
        return (1 - square(s)) ** 0.25 / ratio(s)  # far tails are rare, and may be less exact

    formula = "√2 erfinv x = x p(√(5 - log(1 - x²)) - 4)"
    emit("NORMAL_QUANTILE", formula, ratio, scale, mp.sqrt(5) - 4, 2.36, 20)


if __name__ == "__main__":
    print('"""Minimax polynomials, highest power first. Written by tools/fit_polynomials.py."""')
    exponentials()
    logarithms()
    trigonometric()
    error_functions()
    gamma_functions()
    normal_quantile()
