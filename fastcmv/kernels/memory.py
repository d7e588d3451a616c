"""Refuse a job that cannot fit, before any of it is allocated."""

import contextlib
import math
import os
from collections.abc import Iterator

# Windows has no sysconf, but it does not overcommit either: there the allocation itself fails.
_INSTALLED = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
)


@contextlib.contextmanager
def room_for(doubles: float, what: str) -> Iterator[None]:
    """Raise ValueError if the job is larger than the machine, or if allocating it fails."""
    try:
        if 8 * doubles > _INSTALLED:
            raise MemoryError
        yield
    except MemoryError:
        raise ValueError(
            f"{what} needs about {8 * doubles / 1e9:.3g} GB, which is more memory than there is"
        ) from None
