"""Use fewer threads while other processes want the cores.

OpenMP's threads wait for each other by spinning, so where threads outnumber the cores, a step can
take many times as long as on one thread. The bits do not depend on the threads. So a run that gets
less CPU time than its threads should tries fewer, and one that gets all it asks for tries them all
again. Whichever is faster stays.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

import numba

from fastcmv._numba.threads import reserve_threads

Loop = Callable[[int], int]  # takes at most so many steps, and returns 0 once there are no more

# Seconds over which a pace is measured. Longer reacts later; shorter would span too few of the
# scheduler's turns.
_WINDOW = 0.03
_CROWDED = 0.8  # of its threads' time; a run that gets less CPU time suspects a crowd
_RETRY = 40  # after a trial, wait this many times what it lost, so trials cost under 1/40
_SETTLE = 10  # windows before more threads are tried, once fewer have won
_GROWTH = 8  # at most, from one call's steps to the next: early steps may be the cheapest


class Pacer:
    """Chooses the number of threads, up to ``most``, from the time that steps take."""

    def __init__(
        self,
        wall_clock: Callable[[], float] = time.perf_counter,
        cpu_clock: Callable[[], float] = time.process_time,
    ) -> None:
        self._wall_clock = wall_clock
        self._cpu_clock = cpu_clock
        self._most = 0
        self._work = 0.0
        self._next_trial = 0.0
        self._suspicious = False  # the last window was the first crowded one
        self.threads = 0

    def begin(self, most: int, work: float) -> None:
        """What was learnt carries over, so that a stream of short runs adapts too."""
        if (most, work) != (self._most, self._work):
            reduced = self.threads < self._most
            self.threads = min(self.threads, most) if reduced else most
            self._most = most
            self._work = work
            self._before_trial: tuple[int, float] | None = None  # the threads and their pace
            self._new_window()
        self._call_steps = 1

    def _new_window(self) -> None:
        self._steps = 0
        self._wall = 0.0
        self._cpu = 0.0

    def advance(self, loop: Loop, use: Callable[[int], None], steps: int) -> int:
        """``loop(steps)``, in calls of about a window. Before each, ``use`` gets the threads."""
        while True:
            count = min(steps, self._call_steps)
            use(self.threads)
            wall_start = self._wall_clock()
            cpu_start = self._cpu_clock()
            left = loop(count)
            if left or count == 1:  # else it may have ended early
                self._note(count, self._wall_clock() - wall_start, self._cpu_clock() - cpu_start)
            steps -= count
            if not (left and steps):
                return left

    def _note(self, steps: int, wall: float, cpu: float) -> None:
        fitting = int(steps * _WINDOW / (wall + 1e-9)) + 1
        self._call_steps = min(fitting, _GROWTH * self._call_steps)
        self._steps += steps
        self._wall += wall
        self._cpu += cpu
        if self._wall >= _WINDOW:
            pace = self._steps / self._wall
            if self._before_trial:
                self._end_trial(pace, *self._before_trial)
            elif self._wall_clock() >= self._next_trial:
                self._consider_trial(pace, cores=self._cpu / self._wall)
            self._new_window()

    def _consider_trial(self, pace: float, cores: float) -> None:
        crowded = cores < _CROWDED * self.threads
        # One slow window proves nothing: a kernel may have been compiled in it.
        self._suspicious = crowded and not self._suspicious
        if self._suspicious:
            return
        wanted = max(1, int(cores)) if crowded else self._most
        if wanted != self.threads:
            self._before_trial = self.threads, pace
            self.threads = wanted
            self._call_steps = 1  # they may be far slower

    def _end_trial(self, pace: float, old_threads: int, old_pace: float) -> None:
        self._before_trial = None
        if pace < old_pace:
            self.threads = old_threads
            lost = self._wall * (1 - pace / old_pace)
            self._next_trial = self._wall_clock() + _RETRY * lost
        elif self.threads < old_threads:
            self._next_trial = self._wall_clock() + _SETTLE * _WINDOW


_PACER = Pacer()  # one is enough, since one run at a time holds the threads


@contextlib.contextmanager
def paced(loop: Loop, work: float, use: Callable[[int], None]) -> Iterator[Loop]:
    """``loop`` on the threads that a step's ``work`` is worth, as far as cores are free.

    ``use(threads)`` makes the loop take that many. It is left at one.
    """
    with reserve_threads(work) as most:
        if most == 1:
            yield loop
            return
        allowed = numba.get_num_threads()
        current = most

        def use_only(threads: int) -> None:
            nonlocal current
            use(threads)
            if threads != current:  # or Numba's other threads would still wake, and spin
                numba.set_num_threads(allowed if threads == most else threads)
                current = threads

        _PACER.begin(most, work)
        try:
            yield lambda steps: _PACER.advance(loop, use_only, steps)
        finally:
            use_only(most)
            use(1)
