"""Every term of a population, against NumPy on the members that a snapshot holds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastcmv as fc
from fastcmv._engine.engine import Engine, schedule_data
from fastcmv._engine.options import Options
from fastcmv._measure.particles import read_tiles
from tests.population.linear import CROWD_MEAN

DATA = fc.Observations.from_increments([0.3, -0.2], dt=0.5)
TARGET = fc.Cloud([0.0])
MOMENTS = {"mean": fc.Mean(), "spread": fc.Variance(lambda x, m: x * m.mean)}
TERMS = MOMENTS | {
    "median": fc.Quantile(0.5),
    "distance": fc.Wasserstein(TARGET),
    "largest": fc.Functional(lambda x, w: x.max()),
    "rank": fc.Rank(),
    "pairs": fc.Interaction(lambda x, other: (x - other) ** 2),
    "pull": fc.Convolution(lambda r: np.exp(-(r**2))),
    "smooth": fc.ConditionalMean(None, None, bandwidth=3.0),
}


def naive(x, members):
    """``members`` has a row for each particle."""
    r = x[:, None] - members
    kernel = np.exp(-(r**2) / 18)
    return {
        "mean": members.mean(axis=1),
        "spread": members.var(axis=1) * members.mean(axis=1) ** 2,
        "median": np.median(members, axis=1),
        "distance": abs(members).mean(axis=1),
        "largest": members.max(axis=1),
        "rank": (r >= 0).mean(axis=1),
        "pairs": (r**2).mean(axis=1),
        "pull": np.exp(-(r**2)).mean(axis=1),
        "smooth": (kernel * members).sum(axis=1) / kernel.sum(axis=1),
    }


@pytest.mark.slow
@pytest.mark.parametrize("terms", [MOMENTS, TERMS])
@pytest.mark.parametrize("noise", [{}, {"common_diffusion": 0.5}])
def test_each_particle_reads_the_terms_of_its_own_population(terms, noise):
    model = fc.Model(diffusion=1, sensor=0, initial=stats.norm(), population=terms, **noise)
    options = Options.checked(model, 1100, n_members=7)
    data = schedule_data(model, DATA, options, None)
    engine = Engine(model, options, data.layout, 1)
    engine.load(data.schedule)
    engine.walk(False)
    snapshot = engine.snapshot(copy=True)
    x = snapshot.x
    if noise:
        members = np.column_stack([x, snapshot.attached["members"]])
    else:
        members = np.tile(snapshot.memory["members"], (len(x), 1))
    local = read_tiles(engine.particles.local, len(x)) if engine.particles.local.size else None
    for name, slot in engine.bound.terms.measure.items():
        found = local[:, slot.offset] if slot.varies else engine.scope.values[slot.offset]
        binned = not noise and name in ("pull", "smooth")
        assert_allclose(
            found, naive(x, members)[name], atol=3e-3 if binned else 1e-12, err_msg=name
        )


@pytest.mark.slow
@pytest.mark.parametrize("noise", [{}, {"common_diffusion": 0.0}])
def test_each_member_moves_by_its_own_terms_of_both_laws(noise):
    """One step puts a member at its rank in the crowd, plus 10 times its rank in the filter."""
    model = fc.Model(
        drift=lambda x, m: m.in_crowd + 10 * m.in_filter - x,
        sensor=0,
        initial=stats.norm(),
        population={"in_crowd": fc.Rank(), "mean": fc.Mean()},
        measure={"in_filter": fc.Rank()},
        **noise,
    )
    data = fc.Observations.from_increments([0.0], dt=1)
    members = 3 if noise else 2000
    result = fc.run_filter(
        model, data, 2000, dt=np.inf, n_members=members, record=CROWD_MEAN, seed=1
    )
    assert_allclose(result.records["crowd"][-1], 5 + (members + 1) / (2 * members), atol=0.3)
    assert_allclose(result.var[-1], (11 - 1 / members) ** 2 / 12, rtol=0.05)
    assert_allclose(result.records["doubt"][-1], 100 / 12 / 3 if noise else 0, rtol=0.15, atol=1e-9)
