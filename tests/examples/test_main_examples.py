import re
import runpy
import sys
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def printed_by(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_quickstart_prints_estimates_beside_the_exact_answer(monkeypatch, capsys):
    text = printed_by("quickstart.py", monkeypatch, capsys)
    table = np.loadtxt(re.findall(r"^ \d\.\d .*", text, re.M))
    assert table.shape == (5, 5)
    standard_error = np.sqrt(table[:, 4] / 500_000)  # no row has fewer effective particles
    assert np.all(abs(table[:, 1] - table[:, 2]) < 4 * standard_error + 1e-4)


def test_feedback_on_the_filtered_mean_steadies_the_plant(monkeypatch, capsys):
    text = printed_by("embedding.py", monkeypatch, capsys, "--particles", "5000")
    free, weak, strong = map(float, re.findall(r"t = 5 is +([\d.]+)", text))
    assert free > 20 > 1 > weak > strong
