"""What the ready models share: parameters that are checked whenever they are set."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from fastcmv._errors import ModelError
from fastcmv._model import Model


class ReadyModel(Model):
    """A model that knows which values its parameters may take."""

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        self._check_params()

    def with_params(self, /, **params: Any) -> Self:
        """A model with other values for some parameters, checked as the constructor's are."""
        model = super().with_params(**params)
        model._check_params()
        return model

    def _check_params(self) -> None:
        """Raise a `ModelError` unless the values are valid. Here, each must be one number."""
        for name, value in self.params.items():
            if np.ndim(value):
                raise ModelError(f"{name} must be a number, but has shape {value.shape}")


def require_positive(values: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if np.ndim(values[name]) or not 0 < values[name] < np.inf:
            raise ModelError(f"{name} must be a number in (0, inf), not {values[name]}")


def require_correlation(rho: float) -> None:
    if not -1 <= rho <= 1:
        raise ModelError(f"rho must be a number in [-1, 1], not {rho}")
