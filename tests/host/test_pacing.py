"""The choice of threads, on a machine whose clocks are simulated."""

import numba
import pytest

from fastcmv._numba import pacing
from fastcmv._numba.pacing import Pacer


class Machine:
    """A step is a millisecond of work. ``free`` is the cores that this process can get."""

    def __init__(self, most, free, serial=0.0):
        self.most = most
        self.free = free
        self.serial = serial  # the share of a step in which the other threads sleep
        self.compiling = 0.0  # seconds that the next call spends first, on one thread
        self.wall = self.cpu = 0.0
        self.used = []
        self.pacer = Pacer(lambda: self.wall, lambda: self.cpu)

    def loop(self, steps):
        threads = self.used[-1]
        steps = min(steps, self.left)
        work = steps * 1e-3
        wall = work * (self.serial + (1 - self.serial) / min(threads, self.free))
        if threads > max(self.free, 1):  # they spin
            wall *= 7
            work *= 7
        self.wall += wall + self.compiling
        self.cpu += work + self.compiling
        self.compiling = 0.0
        self.left -= steps
        return self.left

    def seconds(self, steps):
        began = self.wall
        self.left = steps
        self.pacer.begin(self.most, work=1e5)
        while self.pacer.advance(self.loop, self.used.append, 100):
            pass
        assert self.left == 0
        return self.wall - began


def test_a_run_alone_keeps_all_its_threads():
    machine = Machine(8, free=8)
    assert machine.seconds(50_000) == pytest.approx(50 / 8)
    assert set(machine.used) == {8}


def test_a_pause_to_compile_is_not_taken_for_a_crowd():
    machine = Machine(8, free=8)
    machine.compiling = 5.0
    machine.seconds(5000)
    assert set(machine.used) == {8}


def test_threads_that_sleep_are_not_taken_for_a_crowd_for_long():
    assert Machine(8, free=8, serial=0.5).seconds(50_000) < 1.03 * 50 * (0.5 + 0.5 / 8)


@pytest.mark.parametrize(("most", "free"), [(2, 0.5), (2, 1.0), (16, 4.0)])
def test_a_crowded_run_is_about_as_fast_as_with_the_right_threads(most, free):
    assert Machine(most, free).seconds(20_000) < 1.05 * 20 / free


@pytest.mark.parametrize("steps", [1, 5])
def test_a_stream_of_short_runs_adapts_too(steps):
    machine = Machine(2, free=0.5)
    assert sum(machine.seconds(steps) for _ in range(2000)) < 1.15 * 2 * steps / 0.5


def test_the_threads_come_back_when_the_cores_do():
    machine = Machine(4, free=0.5)
    machine.seconds(1000)
    assert machine.used[-1] == 1
    machine.free = 4
    assert machine.seconds(20_000) < 1.05 * 20 / 4


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two threads")
def test_numbas_own_threads_are_lowered_and_put_back(monkeypatch):
    monkeypatch.setattr(pacing, "_PACER", Pacer())
    before = numba.get_num_threads()
    used = []
    with pacing.paced(lambda steps: used.append(numba.get_num_threads()), 1e9, used.append) as loop:
        pacing._PACER.threads = 1
        loop(1)
    assert used[:2] == [1, 1]
    assert (used[-1], numba.get_num_threads()) == (1, before)
