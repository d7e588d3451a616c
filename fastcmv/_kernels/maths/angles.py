"""The inverse trigonometric functions, all through atan2."""

import math

from fastcmv._kernels.maths.bits import fma, horner, unfused, where
from fastcmv._kernels.maths.coefficients import ATAN


@unfused
def atan2(y: float, x: float) -> float:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    slope = where(rise == run, where(run == 0.0, 0.0, 1.0), slope)  # 0 / 0 and inf / inf
    z = slope * slope
    angle = fma(slope * z, horner(z, ATAN), slope)
    angle = where(steep, math.pi / 2 - angle, angle)
    return math.copysign(where(math.copysign(1.0, x) < 0.0, math.pi - angle, angle), y)


@unfused
def atan(x: float) -> float:
    return atan2(x, 1.0)


@unfused
def asin(x: float) -> float:
    return atan2(x, math.sqrt(fma(-x, x, 1.0)))


@unfused
def acos(x: float) -> float:
    return atan2(math.sqrt(fma(-x, x, 1.0)), x)
