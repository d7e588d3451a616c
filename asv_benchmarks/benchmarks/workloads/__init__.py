"""The workloads that bench.py times beside their peers, and that asv tracks.

Each module here whose name does not start with an underscore has a list ``COMPARISONS``. Importing
one builds nothing and imports no peer.
"""

import dataclasses
import importlib
import json
import os
import pkgutil
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

Job = Callable[[], Any]  # does the work once, and returns the answer
Setup = Callable[[], Job]


class Unavailable(Exception):
    """A peer or a data set is not on this machine."""


class Timed(NamedTuple):
    """What a job returns if it has timed itself, as one in another process must."""

    answer: Any
    seconds: float


@dataclasses.dataclass
class Comparison:
    name: str
    ours: Setup
    peers: Mapping[str, Setup]
    tolerance: float  # of the answers' largest absolute difference
    items: float = 1  # the time is shown for one of these
    warm_up: bool = True  # run each job once before timing it
    group: str = ""  # bench.py sums up the ratios of the comparisons that share one


def folder(variable: str) -> Path:
    """A path that bench.py was given as an option."""
    if not os.environ.get(variable):
        raise Unavailable(f"needs --{variable.removeprefix('FASTCMV_').lower()}")
    return Path(os.environ[variable])


def in_particles(script: str, *arguments: Any) -> Job:
    """A job for `particles`, which needs NumPy 1 and so has a Python of its own.

    ``script`` lies in ``particles_scripts``. It reads the arguments as JSON from standard input,
    and prints ``[answer, seconds]``.
    """
    command = [folder("FASTCMV_PARTICLES"), Path(__file__).with_name("particles_scripts") / script]
    given = json.dumps(arguments, default=lambda array: array.tolist())
    return lambda: Timed(*json.loads(subprocess.check_output(command, input=given, text=True)))


def comparisons() -> dict[str, Comparison]:
    names = [each.name for each in pkgutil.iter_modules(__path__) if each.name[0] != "_"]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return {each.name: each for module in modules for each in module.COMPARISONS}
