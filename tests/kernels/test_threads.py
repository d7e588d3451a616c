import numba
import numpy as np
import pytest

from fastcmv.kernels.arrays import Floats1, Floats2
from fastcmv.kernels.structs import Struct, Task, call
from fastcmv.kernels.threads import share, spread, team


class Scale(Task):
    values: Floats1
    factor: float
    done: bool


class Plan(Struct):
    tasks: list[Task]
    table: Floats2
    count: int


@numba.njit
def scale_part(part, parts, values, factor):
    for i in range(*share(part, parts, values.size)):
        if values[i] < 0:
            raise ValueError("negative at", i)
        values[i] *= factor


@numba.njit
def scale_all(values, factor, threads):
    spread(scale_part, threads, (values, factor))


@numba.njit
def scale(task):
    scale_all(task.values, task.factor, 1)
    task.done = True


@numba.njit
def run_plan(plan):
    for task in plan.tasks:
        call(task.procedure, task)
        plan.count += 1
    return plan.table[1, 2]


def test_every_item_is_visited_once():
    values = np.arange(100_001.0)
    with team(values.size) as threads:
        scale_all(values, 2.0, threads)
    np.testing.assert_array_equal(values, 2 * np.arange(100_001.0))


def test_an_exception_in_any_part_reaches_the_caller():
    values = np.ones(100_000)
    values[-1] = -1
    with team(values.size) as threads, pytest.raises(ValueError, match="99999"):
        scale_all(values, 2.0, threads)


def test_small_jobs_and_second_comers_get_one_thread():
    with team(100) as small, team(1e9) as first, team(1e9) as second:
        assert (small, first, second) == (1, numba.get_num_threads(), 1)


def test_python_and_compiled_code_share_a_struct():
    task = Scale(scale, values=np.ones(3), factor=3)
    plan = Plan(tasks=[task, task], table=np.arange(6.0).reshape(2, 3))
    assert run_plan(plan) == 5
    assert (plan.count, task.done, task.values.tolist()) == (2, True, [9, 9, 9])


def test_a_struct_refuses_an_array_that_compiled_code_would_misread():
    with pytest.raises(TypeError, match="contiguous 2-D"):
        Plan(table=np.ones((3, 4))[:, ::2])
