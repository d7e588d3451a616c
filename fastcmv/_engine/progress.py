"""Run a compiled loop in slices of a tenth of a second, for Ctrl-C and a progress bar."""

import sys
import time
from collections.abc import Callable
from typing import Any, Literal

Progress = bool | Literal["auto"] | None

SLICE, _PATIENCE = 0.1, 1.0  # seconds


def check_progress(progress: Any) -> None:
    if progress not in (True, False, None, "auto"):
        raise ValueError(f'progress must be "auto", True or False, not {progress!r}')


def new_bar(progress: Progress, **options: Any) -> Any:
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


def in_slices(
    advance: Callable[[int], int],
    status: Callable[[], tuple[int, int]],
    progress: Progress,
    unit: str = "step",
) -> None:
    """Call ``advance(steps)`` until it returns 0. ``status`` gives the steps done and in all."""
    steps, bar = 1, None
    began = last = time.perf_counter()
    try:
        while advance(steps):
            now = time.perf_counter()
            steps, last = next_slice(steps, now - last), now
            if progress and (progress is True or now - began > _PATIENCE):
                done, total = status()
                bar = new_bar(progress, total=total, initial=done, unit=unit)
                progress = False  # one try is enough
            if bar is not None:
                bar.update(status()[0] - bar.n)
        if bar is not None:
            bar.update(bar.total - bar.n)
    finally:
        if bar is not None:
            bar.close()
