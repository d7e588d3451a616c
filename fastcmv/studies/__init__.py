"""How a filter's error depends on the number of particles and on the step."""

from typing import TYPE_CHECKING

from fastcmv.kernels.lazy import lazy_exports

if TYPE_CHECKING:
    pass

__getattr__, __dir__, __all__ = lazy_exports(__name__)
