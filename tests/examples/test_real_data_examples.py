import matplotlib
import numpy as np
import pytest

from examples import co2, lorenz63, nile, sir, volatility

matplotlib.use("agg")


@pytest.fixture
def run(tmp_path):
    def run(example, *options):
        answer = example.main([*map(str, options), "--save", str(tmp_path / "picture.png")])
        assert (tmp_path / "picture.png").stat().st_size
        return answer

    return run


def test_nile(run):
    fit = run(nile, "--particles", 2000)
    for name, exact in nile.EXACT.items():
        assert abs(fit.params[name] - exact) < 0.25 * fit.standard_errors[name]


def test_co2_with_gaps_as_nan_or_dropped(run):
    # Over seeds the log-likelihood has a standard deviation of 0.4. Closing the gaps costs 13.
    for result, rows in zip(run(co2, "--particles", 50_000), (2284, 2225), strict=True):
        assert len(result) == rows
        assert result.log_likelihood == pytest.approx(-1806.372, abs=2.0)
        assert abs(result.mean[-1] - 371.445842) < 5 * np.sqrt(0.0703 / result.ess[-1])


def test_jitter_keeps_lorenz_63_in_sight(run):
    errors = run(lorenz63, "--runs", 7)
    assert np.median(errors[0.3]) <= 0.31 < 3 < errors[0.0].min()


def test_sir(run):
    fit, covered = run(sir, "--particles", 100)
    for name, true in sir.TRUE.items():
        assert abs(fit.params[name] - true) < 3 * fit.standard_errors[name] < true / 4
    assert covered >= 0.75


def test_volatility(run, data_folder):
    fit, published, narrower = run(volatility, data_folder / "DEXUSUK.csv", "--particles", 500)
    assert published == pytest.approx(-936.80, abs=1.0)  # five standard deviations
    assert fit.converged and 0.6 < narrower < 0.9  # about 1 / √2 for a slow random walk
    for name, (value, error) in volatility.EXACT.items():
        assert abs(fit.params[name] - value) < 0.6 * error
        assert fit.standard_errors[name] == pytest.approx(error, rel=0.5)
