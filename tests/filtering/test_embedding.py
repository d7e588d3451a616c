import gc
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import fastcmv as fc

MODEL = fc.Model(
    drift=lambda x, m, p, c: p.a * x + 0.5 * m.shifted + c.u,
    diffusion=0.6,
    common_diffusion=0.3,
    sensor=lambda x, m, y: 3 * x - 0.2 * m.shifted + 0.1 * y,
    initial=lambda rng, n, p: rng.normal(p.shift, 1, n),
    measure={"shifted": fc.Mean(lambda x, p: x + p.shift)},
    params={"a": -1.0, "shift": 0.25},
)
RECORD = {"square": fc.Mean(lambda x: x * x)}
COMPILED = MODEL.compile(inputs={"u": 0.0}, record=RECORD)
TIMES = np.cumsum(np.r_[0, np.random.default_rng(0).uniform(0.02, 0.1, 30)])
DY = np.random.default_rng(1).normal(0, 0.3, 30)
DY[7] = np.nan
CONTROLS = np.cos(np.arange(30.0))


@numba.njit
def drive(state, times, dy, controls, shifts):
    rows = np.empty((len(dy), 5))
    for k in range(len(dy)):
        state.inputs.u, state.params.shift = controls[k], shifts[k]
        COMPILED.step(state, times[k + 1], dy[k])
        rows[k] = state.mean, state.var, state.ess, state.log_mass, state.records.square
    return rows, COMPILED.particles(state), COMPILED.weights(state)


def rows_of(result):
    columns = result.mean, result.var, result.ess, result.log_mass, result.records["square"]
    return np.column_stack(columns)


@pytest.mark.parametrize("options", [{}, {"dt": 0.03}, {"resample": None}], ids=str)
def test_driven_by_hand_it_has_the_bits_of_run_filter(options):
    compiled = MODEL.compile(inputs={"u": 0.0}, record=RECORD, **options)
    state = compiled.start(20_000, seed=3)
    gc.collect()
    with compiled.threads(state):
        rows, x, weights = drive(state, TIMES, DY, CONTROLS, np.full(30, 0.25))
    observations = fc.Observations.from_increments(DY, TIMES)
    result = fc.run_filter(
        MODEL, observations, 20_000, seed=3, record=RECORD, inputs={"u": CONTROLS}, **options
    )
    assert result.resampled.any() == ("resample" not in options)
    np.testing.assert_array_equal(rows, rows_of(result)[1:])
    np.testing.assert_array_equal(x, result.final.x)
    np.testing.assert_allclose(weights, result.final.weights, rtol=1e-12)
    assert (state.t, state.log_likelihood) == (TIMES[-1], result.log_likelihood)


def test_parameters_change_between_steps_as_between_updates():
    shifts = np.linspace(0.25, 2, 30)
    rows, _, _ = drive(COMPILED.start(500, seed=3), TIMES, DY, CONTROLS, shifts)
    live = fc.Filter(MODEL, 500, seed=3, record=RECORD)
    for k in range(30):
        live.set_params(shift=shifts[k])
        piece = fc.Observations.from_increments(DY[k : k + 1], TIMES[k : k + 2])
        result = live.update(piece, inputs={"u": CONTROLS[k]})
        np.testing.assert_array_equal(rows[k], rows_of(result)[-1])


def test_samples_of_a_vector_state():
    model = fc.Model(
        transition=lambda x, z: (0.9 * x[0] + z[0], x[1] + x[0]),
        log_density=lambda x, y: fc.logpdf.normal(y, x, 2.0),
        initial=(0.0, 1.0),
    )
    samples = np.random.default_rng(2).normal(size=(12, 2))
    compiled = model.compile(channels=2)
    state = compiled.start(700, seed=1)
    assert state.mean.tolist() == [0, 1]
    for t, sample in enumerate(samples):
        compiled.step(state, t, sample)
    result = fc.run_filter(model, fc.Observations.from_samples(samples), 700, seed=1)
    np.testing.assert_array_equal(state.mean, result.mean[-1])
    np.testing.assert_array_equal(compiled.particles(state), result.final.x)
    with pytest.raises(ValueError, match="whole number"):
        compiled.step(state, 12.5, samples[0])


def test_each_turn_of_a_prange_drives_a_state_of_its_own():
    @numba.njit(parallel=True)
    def drive_all(states, times, dy):
        for i in numba.prange(len(states)):
            state = states[i]
            state.params.a = -1.0 - i
            for k in range(len(dy)):
                COMPILED.step(state, times[k + 1], dy[k])

    states = np.asarray(COMPILED.start_many(300, range(5)))[1:]
    gc.collect()
    drive_all(states, TIMES, DY)
    data = fc.Observations.from_increments(DY, TIMES)
    for i, state in enumerate(states):
        model = MODEL.with_params(a=-1.0 - i)
        result = fc.run_filter(model, data, 300, seed=i + 1, record=RECORD, inputs={"u": 0.0})
        assert (state.mean, states["ess"][i]) == (result.mean[-1], result.ess[-1])
    with pytest.raises(ValueError, match="start_many"):
        COMPILED.step(states.copy()[0], 9.0, 0.0)


def test_restart_from_compiled_code_is_a_new_start():
    @numba.njit
    def episode(state, seed):
        COMPILED.restart(state, seed)
        COMPILED.step(state, 0.1, 0.2)
        return state.mean

    state, fresh = COMPILED.start(100, seed=1), COMPILED.start(100, seed=2)
    COMPILED.step(fresh, 0.1, 0.2)
    assert episode(state, 1) != episode(state, 2) == fresh.mean


@pytest.mark.parametrize(
    ("t", "y", "message"),
    [
        (0.0, 0.1, "after"),
        (np.nan, 0.1, "finite"),
        (1.0, np.inf, "infinite"),
        (1.0, (0.1, 0.2), "channel"),
    ],
)
def test_a_bad_step_is_refused_and_harms_nothing(t, y, message):
    state = COMPILED.start(10, seed=1)
    with pytest.raises(ValueError, match=message):
        COMPILED.step(state, t, y)
    COMPILED.step(state, 0.1, 0.0)
    assert state.t == 0.1


def test_a_failed_or_copied_state_cannot_be_stepped():
    state = COMPILED.start(10, seed=1)
    with pytest.raises(ValueError, match="copy"):
        COMPILED.step(state.copy(), 0.1, 0.0)
    state.params.a = np.inf
    with pytest.raises(fc.FilterError):
        COMPILED.step(state, 0.1, 0.0)
    assert np.isnan(state.mean)
    with pytest.raises(ValueError, match="restart"):
        COMPILED.step(state, 0.2, 0.0)


def test_a_cached_loop_loads_in_a_new_process(tmp_path):
    (tmp_path / "loop.py").write_text(
        "import numba, fastcmv as fc\n"
        "compiled = fc.Model(drift=lambda x: -x, initial=3).compile()\n"
        "@numba.njit(cache=True)\n"
        "def loop(state):\n"
        "    for k in range(10): compiled.step(state, 0.1 * (k + 1), 0.0)\n"
        "    return state.mean\n"
        "print(round(loop(compiled.start(5)), 8), sum(loop.stats.cache_hits.values()))\n"
    )
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(tmp_path)!r}); import loop"]
    root = Path(fc.__file__).parents[1]
    printed = [subprocess.check_output(command, text=True, cwd=root).split() for _ in range(2)]
    assert printed == [["1.04603532", "0"], ["1.04603532", "1"]]
