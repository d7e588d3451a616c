"""A filter on disk: a NumPy ``.npz`` archive with a JSON header, and no pickle.

Version 1 holds ``header``, ``x``, and ``log_weights`` unless they are equal. The archive's CRC-32
sums reveal damage.
"""

import contextlib
import json
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.clock import Clock
from fastcmv._engine.cloud import Snapshot
from fastcmv._numba.arrays import Floats

FORMAT, VERSION = "fastcmv checkpoint", 1
_ARRAYS = "x", "log_weights"


class Checkpoint(NamedTuple):
    options: dict[str, Any]  # Filter's arguments
    records: list[str]
    model: dict[str, Any]  # as `identity.describe` gives it
    first_params: dict[str, Any]  # before any `set_params`
    params: dict[str, Any]
    clock: Clock | None
    snapshot: Snapshot


def arrays_of(snapshot: Snapshot) -> dict[str, Floats]:
    return {name: array for name in _ARRAYS if (array := getattr(snapshot, name)) is not None}


def write(
    path: str | os.PathLike[str], checkpoint: Checkpoint, store: Callable[..., None] = np.savez
) -> None:
    """Replace the file in one step, so that a process killed meanwhile leaves the old one whole."""
    arrays = arrays_of(checkpoint.snapshot)
    numbers = {k: v for k, v in checkpoint.snapshot._asdict().items() if k not in _ARRAYS}
    clock = checkpoint.clock and checkpoint.clock.to_json()
    header = checkpoint._replace(clock=clock, snapshot=numbers)._asdict()  # type: ignore[arg-type]
    text = json.dumps(
        {"format": FORMAT, "version": VERSION, "weighted": len(arrays) > 1, **header},
        default=np.ndarray.tolist,
    )
    target = Path(path).resolve()
    unfinished = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        with unfinished.open("xb") as file:
            store(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> Checkpoint:
    with opened(path) as (header, archive), blaming(path):
        saved = parse(header, archive.__getitem__)
        require_length(len(saved.snapshot.x), header["options"]["n_particles"])
        return saved


@contextlib.contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile, NumPy and json each have their own
        raise ValueError(
            f"{path} is damaged, cut short, or no fastcmv checkpoint ({type(error).__name__}); "
            "load an earlier one"
        ) from error


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    """The header and the archive."""
    with Path(path).open("rb") as file:
        with blaming(path):
            archive = np.load(file)
            header = json.loads(archive["header"].tobytes())
            version = header["version"] if header["format"] == FORMAT else None
        if version != VERSION:
            raise ValueError(
                f"{path} has checkpoint version {version}, but this fastcmv reads version "
                f"{VERSION}; upgrade fastcmv"
            )
        yield header, archive


def require_length(found: int, n_particles: int) -> None:
    if found != n_particles:
        raise ValueError("the arrays do not match the header")


def parse(header: dict[str, Any], fetch: Callable[[str], Floats]) -> Checkpoint:
    x, numbers = fetch("x"), header["snapshot"]
    log_weights = fetch("log_weights") if header["weighted"] else None
    clock = header["clock"] and Clock.from_json(header["clock"])
    header |= {"clock": clock, "snapshot": Snapshot(x, log_weights, **numbers)}
    return Checkpoint(*(header[name] for name in Checkpoint._fields))
