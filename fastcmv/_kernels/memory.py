"""Refuse a job that cannot fit, before any of it is allocated."""

import contextvars
import functools
import math
import os
import re
from pathlib import Path

_TRIFLE = 2**24  # bytes; a smaller job cannot spare the time to ask the system what is free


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


def _bytes_in(file: str, label: str, unit: int = 1024) -> int | None:
    """A figure of this process, from Linux's /proc."""
    found = re.search(rf"^{label}:?\s+(\d+)", _text(Path("/proc/self", file)), re.MULTILINE)
    return int(found[1]) * unit if found else None


def _free_bytes() -> float:
    """What this process may still take."""
    free = _capacity() - (_bytes_in("status", "VmRSS") or 0)
    if address_limit := _bytes_in("limits", "Max address space", unit=1):  # ulimit -v
        free = min(free, address_limit - (_bytes_in("status", "VmSize") or 0))
    return max(free, 0)


class Budget:
    """The memory of one job. Within ``with budget:``, every `room_for` adds to it.

    The sum is needed because the system gives memory only when it is first written: each array of
    a job may be granted, and the process then killed. A new budget carries on from ``start``.
    """

    def __init__(self, start: "Budget | None" = None) -> None:
        self.bytes: float = start.bytes if start else 0.0
        self._free: float | None = start._free if start else None  # when the job began
        self._tokens: list[contextvars.Token[Budget | None]] = []

    @staticmethod
    def current() -> "Budget":
        """That of the job which is being set up, or else a new one."""
        return _ACTIVE.get() or Budget()

    def __enter__(self) -> "Budget":
        self._tokens.append(_ACTIVE.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _ACTIVE.reset(self._tokens.pop())

    def add(self, doubles: float, what: str) -> None:
        """Count so many more numbers of 8 bytes, or refuse the job in the name of ``what``."""
        total = self.bytes + 8 * doubles
        if total > _TRIFLE:
            if self._free is None:
                self._free = _free_bytes()
            if total > self._free:
                raise _too_large(what, total)
        self.bytes = total


_ACTIVE: contextvars.ContextVar[Budget | None] = contextvars.ContextVar("budget", default=None)


def _too_large(what: str, size: float) -> ValueError:
    return ValueError(f"{what} needs about {size / 1e9:.3g} GB, which is more memory than there is")


def require_room(doubles: float, what: str) -> None:
    """Look ahead: refuse a job that has no room for so much more, but add nothing to its budget."""
    Budget(_ACTIVE.get()).add(doubles, what)


class room_for:
    """A block that allocates so many ``doubles``, and adds them to the job's budget.

    Count only the block's own. It raises ValueError if they do not fit beside the rest.
    """

    def __init__(self, doubles: float, what: str) -> None:
        self._doubles = doubles
        self._what = what

    def __enter__(self) -> None:
        self._budget = Budget.current()
        self._budget.add(self._doubles, self._what)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, MemoryError):
            raise _too_large(self._what, self._budget.bytes) from None
