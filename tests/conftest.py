import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# Test processes share the cores, where OpenMP's spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# A background job starts with SIGINT ignored, and the tests of Ctrl-C would never be interrupted.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No deadline: the first example pays for compilation.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture
def data_folder():
    """The real data sets, which are not part of the repository."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside the repository")
    return folder
