import os
import sys

import pytest

import fastcmv as fc
from fastcmv._engine import progress

MODEL = fc.Model(diffusion=1, initial=0)
DATA = fc.Observations.from_increments([0.0] * 50, dt=1)


@pytest.fixture
def impatient(monkeypatch):
    """Every run counts as a long one."""
    monkeypatch.setattr(progress, "_PATIENCE", 0.0)


def shown_at_a_terminal(monkeypatch, **options):
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w") as writer:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", writer)
            fc.run_filter(MODEL, DATA, 10, **options)
        print("end", end="", file=writer, flush=True)
        shown = b""
        while not shown.endswith(b"end"):
            shown += reader.read(4096)
    return shown.decode().removesuffix("end")


def test_a_long_run_shows_a_bar_at_a_terminal_unless_told_not_to(monkeypatch, impatient):
    assert "/50" in shown_at_a_terminal(monkeypatch)
    assert shown_at_a_terminal(monkeypatch, progress=False) == ""


def test_a_short_run_shows_none(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 1e6)
    assert shown_at_a_terminal(monkeypatch) == ""


def test_elsewhere_there_is_a_bar_only_on_request(capsys, impatient):
    fc.run_filter(MODEL, DATA, 10)
    assert capsys.readouterr() == ("", "")
    fc.run_filter(MODEL, DATA, 10, progress=True)
    assert "50/50" in capsys.readouterr().err
