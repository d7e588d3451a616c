"""Run a compiled loop in slices of a tenth of a second, for Ctrl-C and a progress bar."""

import sys
import time
from collections.abc import Callable
from typing import Any, Literal

Progress = bool | Literal["auto"] | None

_SLICE, _PATIENCE = 0.1, 1.0  # seconds


def check_progress(progress: Any) -> None:
    if progress not in (True, False, None, "auto"):
        raise ValueError(f'progress must be "auto", True or False, not {progress!r}')


def _watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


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
            # Grow gradually, since the first steps of a run may be much cheaper than the rest.
            steps = max(1, int(steps * min(8.0, _SLICE / (now - last + 1e-9))))
            last = now
            if bar is None and progress and (progress is True or now - began > _PATIENCE):
                if progress == "auto" and not _watched():
                    progress = False
                    continue
                from tqdm.auto import tqdm

                done, total = status()
                bar = tqdm(total=total, initial=done, unit=unit, leave=progress is True)
            if bar is not None:
                bar.update(status()[0] - bar.n)
        if bar is not None:
            bar.update(bar.total - bar.n)
    finally:
        if bar is not None:
            bar.close()
