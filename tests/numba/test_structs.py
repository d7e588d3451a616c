from collections.abc import Callable
from functools import partial

import numba
import numpy as np
import pytest

from fastcmv._numba.arrays import Floats1, Floats2
from fastcmv._numba.structs import Struct


class Row(Struct):
    values: Floats1


class LabelledRow(Row):
    label: int


class Factor(Struct):
    value: float


class Job(Struct):
    row: Row
    steps: list[Callable[[Row], None]]
    finish: Callable[["Job"], None]
    extra: Callable[[Row], None] | None
    table: Floats2
    count: int


@numba.njit
def scale(factor, row):
    row.values[:] *= factor.value


@numba.njit
def negate(row):
    row.values[:] *= -1


@numba.njit
def count(job):
    job.count += len(job.steps)


@numba.njit
def run(job):
    for step in job.steps:
        step(job.row)
    if job.extra:
        job.extra(job.row)
    job.finish(job)
    return job.table[1, 2]


def new_job(**fields):
    row = LabelledRow(values=np.ones(3))
    return Job(row=row, finish=count, table=np.arange(6.0).reshape(2, 3), **fields)


@pytest.mark.parametrize(("extra", "expected"), [(None, -9), (negate, 9)])
def test_python_and_compiled_code_share_a_struct(extra, expected):
    triple = partial(scale, Factor(value=3))
    job = new_job(steps=[triple, negate, triple], extra=extra)
    assert run(job) == 5
    assert (job.count, job.row.values.tolist()) == (3, [expected] * 3)


def test_a_field_refuses_what_compiled_code_would_misread():
    with pytest.raises(TypeError, match="contiguous 2-D"):
        new_job().table = np.ones((3, 4))[:, ::2]
    with pytest.raises(TypeError, match="cannot stand for"):
        new_job().row = Factor()


def test_a_procedure_must_be_given():
    with pytest.raises(TypeError, match="needs its procedures: finish"):
        Job()
    with pytest.raises(TypeError, match="needs its procedures: finish"):
        new_job().finish = None


def test_an_optional_procedure_that_is_none_cannot_be_called():
    with pytest.raises(TypeError, match="is None"):
        numba.njit(lambda job: job.extra(job.row))(new_job())


@pytest.mark.parametrize(
    "wrong", [count, scale, numba.njit(lambda row: row.values[0])], ids=["type", "count", "result"]
)
def test_a_kernel_of_another_signature_is_refused_when_it_is_assigned(wrong):
    with pytest.raises((TypeError, numba.TypingError)):
        new_job(extra=wrong)


@pytest.mark.parametrize("caller", [lambda job: job.finish(job.row), lambda job: job.finish()])
def test_a_call_with_wrong_arguments_does_not_compile(caller):
    with pytest.raises(numba.TypingError, match="cannot"):
        numba.njit(caller)(new_job())
