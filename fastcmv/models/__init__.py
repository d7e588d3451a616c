"""Ready models. Each is an `fc.Model` that also knows its exact answer."""

from typing import TYPE_CHECKING

from fastcmv.kernels.lazy import lazy_exports

if TYPE_CHECKING:
    from fastcmv.models.benes import Benes
    from fastcmv.models.explicit import Explicit
    from fastcmv.models.linear_gaussian import Exact, LinearGaussian

__getattr__, __dir__, __all__ = lazy_exports(__name__)
