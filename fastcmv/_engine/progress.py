"""Run a compiled loop in slices of a tenth of a second, for Ctrl-C and a progress bar."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

Progress = bool | Literal["auto"] | None

SLICE = 0.1  # seconds; longer would delay Ctrl-C, and shorter would return to Python more often
_PATIENCE = 1.0  # seconds before "auto" shows a bar


def check_progress(progress: Any) -> None:
    if progress not in (True, False, None, "auto"):
        raise ValueError(f'progress must be "auto", True or False, not {progress!r}')


def _new_bar(progress: Progress, **options: Any) -> Any:
    """A tqdm bar, or None if it is not wanted or nobody would see it."""
    watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not (watched if progress == "auto" else progress):
        return None
    from tqdm.auto import tqdm

    return tqdm(leave=progress is True, **options)


def next_slice(steps: int, seconds: float) -> int:
    """The steps that should fill a slice, when the last ``steps`` took so many ``seconds``."""
    # Grow gradually, since the first steps of a run may be much cheaper than the rest.
    return max(1, int(steps * min(8.0, SLICE / (seconds + 1e-9))))


@contextlib.contextmanager
def progress_bar(
    progress: Progress, status: Callable[[], tuple[int, int | None]], unit: str
) -> Iterator[Callable[[], None]]:
    """Gives a function that shows the ``status``: the work done, and that in all if it is known."""
    due = time.perf_counter() + (0.0 if progress is True else _PATIENCE)
    bar = None

    def show() -> None:
        nonlocal bar, due
        if progress and time.perf_counter() >= due:
            due = math.inf  # one try is enough
            done, total = status()
            bar = _new_bar(progress, total=total, initial=done, unit=unit)
        if bar is not None:
            done, bar.total = status()
            bar.update(done - bar.n)

    try:
        yield show
        if bar is not None and bar.total:
            bar.update(bar.total - bar.n)
    finally:
        if bar is not None:
            bar.close()


def in_slices(
    advance: Callable[[int], int],
    status: Callable[[], tuple[int, int]],
    progress: Progress,
    unit: str = "step",
) -> None:
    """Call ``advance(steps)`` until it returns 0. ``status`` gives the steps done and in all."""
    began = time.perf_counter()
    steps = 1
    if not advance(steps):  # a stream's update of one step has no time for a bar
        return
    with progress_bar(progress, status, unit) as show:
        while True:
            show()
            now = time.perf_counter()
            steps = next_slice(steps, now - began)
            began = now
            if not advance(steps):
                return
