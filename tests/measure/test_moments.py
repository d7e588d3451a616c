import numpy as np
import pytest

import fastcmv as fc

CLOCK = fc.Observations.from_increments([0.0, 0.0], dt=0.5, t0=1)
RECORDS = {
    "mean": fc.Mean(),
    "cov": fc.Covariance(),
    "plain": fc.Variance(weighted=False),
    "f": fc.Mean(lambda x: (np.cos(x[0]), x[0] * x[1])),
    "f var": fc.Variance(lambda x: (np.cos(x[0]), x[0] * x[1])),
    "f cov": fc.Covariance(lambda x: (np.cos(x[0]), x[0] * x[1])),
}


def first_row(cloud, record):
    run = fc.run_filter(fc.Model(initial=cloud), CLOCK, len(cloud), record=record, resample=None)
    return {"var": run.var[0], "ess": run.ess[0]} | {k: v[0] for k, v in run.records.items()}


@pytest.mark.parametrize("n", [1, 5, 511, 512, 513, 70_001])
def test_records_agree_with_numpy(n):
    rng = np.random.default_rng(n)
    x, w = rng.normal(size=(n, 2)) @ [[1, 0.5], [0, 2]] + 3, rng.uniform(0.5, 1, n)
    w[1024:2100] = 0  # whole tiles
    f = np.c_[np.cos(x[:, 0]), x[:, 0] * x[:, 1]]
    cov, f_cov = (
        np.cov(each, rowvar=False, aweights=w, ddof=0) if n > 1 else 0 * np.eye(2)
        for each in (x, f)
    )
    expected = {
        "mean": np.average(x, 0, w),
        "cov": cov,
        "var": np.diag(cov),
        "plain": x.var(axis=0),
        "f": np.average(f, 0, w),
        "f var": np.diag(f_cov),
        "f cov": f_cov,
        "ess": w.sum() ** 2 / (w @ w),
    }
    for name, value in first_row(fc.Cloud(x, w), RECORDS).items():
        np.testing.assert_allclose(value, expected[name], 1e-11, 1e-14, err_msg=name, strict=True)


def test_a_large_offset_costs_no_accuracy():
    row = first_row(fc.Cloud(1e9 + np.arange(3), [1, 2, 1]), {"cov": fc.Covariance()})
    assert (row["var"], row["cov"]) == pytest.approx((0.5, 0.5), rel=1e-14)


def test_an_outlier_without_weight_costs_no_accuracy():
    cloud = fc.Cloud([-1e140, 1, 2, 3], [0, 1, 2, 1])
    row = first_row(cloud, {"root": fc.Mean(np.sqrt)})
    assert (row["var"], row["root"]) == pytest.approx((0.5, (1 + 8**0.5 + 3**0.5) / 4))


def test_terms_read_earlier_terms_the_time_and_the_parameters():
    model = fc.Model(
        drift=lambda x, m: m.third - x * m.var,
        initial=fc.Cloud([0, 1, 3], [2, 1, 1]),
        measure={
            "mean": fc.Mean(),
            "third": fc.Mean(lambda x, m, t, p: p.scale * t * (x - m.mean) ** 3),
            "var": fc.Variance(),
        },
        params={"scale": 0.1},
    )
    record = {"seen": fc.Mean(lambda m, t: (t, m.third))}
    run = fc.run_filter(model, CLOCK, 3, dt=0.25, record=record)
    x, w, rows = np.array([0.0, 1, 3]), np.array([0.5, 0.25, 0.25]), []
    for t in np.arange(1, 2.1, 0.25):
        third = 0.1 * t * w @ (x - w @ x) ** 3
        rows.append((w @ x, t, third))
        x = x + 0.25 * (third - x * (w @ (x - w @ x) ** 2))
    np.testing.assert_allclose(np.c_[run.mean, run.records["seen"]], rows[::2], rtol=1e-12)
