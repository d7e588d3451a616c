"""Refuse a job that cannot fit, before any of it is allocated."""

import functools
import math
import os
from pathlib import Path


def group_limit(root: Path = Path("/")) -> float:
    """The bytes that a container or a batch job may use. Past them Linux kills the process."""
    limits = [math.inf]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        if folder in controllers.split(","):
            own = Path(group.lstrip("/"))
            files = (root / "sys/fs/cgroup" / folder / each / name for each in (own, *own.parents))
            limits += [int(text) for text in map(_text, files) if text.isdigit()]
    return min(limits)


def _text(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


@functools.cache
def _capacity() -> float:
    if not hasattr(os, "sysconf"):  # Windows does not overcommit: there the allocation itself fails
        return math.inf
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), group_limit())


class room_for:
    """A block that raises ValueError if its job is larger than the machine, or cannot allocate."""

    def __init__(self, doubles: float, what: str) -> None:
        self._bytes, self._what = 8 * doubles, what

    def __enter__(self) -> None:
        if self._bytes > _capacity():
            self.__exit__(MemoryError)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, MemoryError):
            size = f"{self._bytes / 1e9:.3g} GB"
            message = f"{self._what} needs about {size}, which is more memory than there is"
            raise ValueError(message) from None
