"""Check the parameters of a ready model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcmv._errors import ModelError


def require_within(
    params: Mapping[str, Any], low: float, high: float, *names: str, closed: bool = True
) -> None:
    for name in names:
        value = params[name]
        if np.ndim(value) or not (low <= value <= high if closed else low < value < high):
            interval = f"[{low:g}, {high:g}]" if closed else f"({low:g}, {high:g})"
            raise ModelError(f"{name} must be a number in {interval}, not {value}")
