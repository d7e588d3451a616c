import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, picture, *arguments):
    found = runpy.run_path(EXAMPLES / name)["main"]([*arguments, "--save", str(picture)])
    assert picture.stat().st_size > 10_000
    return found


def test_explicit_solution(tmp_path):
    mean, slope = run("explicit_solution.py", tmp_path / "e.png", "--dt", "2e-4", "--repeats", "60")
    assert slope.low < -0.85 and -1.15 < slope.high < -0.5  # this step leaves a floor of its own
    assert 0.005 / 25 < mean[2] < 0.02 / 25


def test_convergence(tmp_path):
    studies = run("convergence.py", tmp_path / "c.png", "--paths", "8", "--accuracy", "0.05")
    for study, slope in zip(studies, (-1, 2, -1), strict=True):
        assert study.slope.value == pytest.approx(slope, abs=0.75)
