import numpy as np
import pytest

from examples import feedback_gain, hidden_crowd

pytestmark = pytest.mark.slow


def test_the_herding_is_that_of_the_exact_likelihood():
    estimate, exact = hidden_crowd.main(["--particles", "300", "--samples", "150"])
    assert abs(estimate - exact) < 0.1  # well within its standard error


def test_the_best_gain_is_the_exact_one():
    found, exact = feedback_gain.main(["--paths", "600"])
    np.testing.assert_allclose(found, exact, rtol=0.12)
