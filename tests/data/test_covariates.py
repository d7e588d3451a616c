"""Inputs that are interpolated, and an initial law that reads inputs."""

import numpy as np
import pandas as pd
import pytest

import fastcmv as fc

# The state adds up the input's values and counts its steps, and a sample scores the input then.
MODEL = fc.Model(
    transition=lambda x, c, dt: (x[0] + c.u * dt, x[1] + 1),
    log_density=lambda c, y, x, p: -c.u - 0.5 * (y - p.a * x[0]) ** 2,
    sample=lambda x: x[0],
    initial=lambda c: (c.u + c.v, 0),
    params={"a": 0.0},
)
KNOTS = ([-1.0, 0.3, 0.35, 1.7, 4.0], [2.0, 1.0, 5.0, -1.0, 3.0])
INPUTS = {"v": 10.0, "u": fc.Interpolated(KNOTS)}
DATA = fc.Observations.from_samples([0.0, 0.0, 0.0], [1.0, 2.0, 3.0], t0=0.0)
U = np.interp(np.arange(13) / 4, *KNOTS)
SUMS = 10 + U[0] + np.cumsum(U[:-1] / 4)[3::4]


def test_steps_read_the_line_at_their_start_and_samples_at_their_time():
    result = fc.run_filter(MODEL, DATA, 2, dt=0.25, inputs=INPUTS)
    np.testing.assert_allclose(result.mean, np.column_stack([SUMS, [4, 8, 12]]))
    assert result.log_likelihood == pytest.approx(-U[4::4].sum())
    table = fc.Interpolated(pd.DataFrame({"v": 10.0, "u": KNOTS[1]}, index=KNOTS[0]))
    assert np.array_equal(fc.run_filter(MODEL, DATA, 2, dt=0.25, inputs=table).mean, result.mean)


def test_pieces_and_checkpoints_give_the_same_bits(tmp_path):
    live = fc.Filter(MODEL, 2, dt=0.25)
    with pytest.raises(ValueError, match="no cloud before the first update"):
        live.save(tmp_path / "early.npz")
    live.update(fc.Observations.from_samples([0.0], [1.0], t0=0.0), inputs=INPUTS)
    live.save(tmp_path / "live.npz")
    live = fc.Filter.load(tmp_path / "live.npz", MODEL)
    rest = live.update(fc.Observations.from_samples([0.0, 0.0], [2.0, 3.0]))
    assert np.array_equal(rest.mean, fc.run_filter(MODEL, DATA, 2, dt=0.25, inputs=INPUTS).mean[1:])
    with pytest.raises(ValueError, match=r"interpolated, so it needs a value at or after .* 5"):
        live.update(fc.Observations.from_samples([0.0], [5.0]))


def test_each_run_starts_from_its_own_inputs():
    each = [INPUTS, INPUTS | {"v": 20.0}]
    many = fc.run_many(2 * [(MODEL, DATA, 2, {"dt": 0.25, "inputs": own}) for own in each])
    np.testing.assert_allclose([result.mean[:, 0] for result in many], 2 * [SUMS, SUMS + 10])
    panel = [
        fc.simulate(MODEL, 3.0, 0.25, times=[1, 2, 3], inputs=own).observations for own in each
    ]
    np.testing.assert_allclose(panel[1].values[-3:], SUMS + 10)
    fit = fc.fit(MODEL, panel, 1, {"a": (None, None)}, dt=0.25, inputs=each, seed=1)
    assert fit.params["a"] == pytest.approx(1, abs=1e-3)
    with pytest.raises(fc.ModelError, match="initial reads c, but there are no inputs"):
        fc.run_filter(MODEL, DATA, 2, dt=0.25)
