"""A filter on disk: a NumPy ``.npz`` archive with a JSON header, and no pickle.

Version 1 holds ``header``, ``x``, and ``log_weights`` unless they are equal. The archive's CRC-32
sums reveal damage.
"""

import json
import os
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastcmv.filtering.clock import Clock
from fastcmv.filtering.engine import Snapshot

FORMAT, VERSION = "fastcmv checkpoint", 1


class Checkpoint(NamedTuple):
    options: dict[str, Any]  # Filter's arguments
    records: list[str]
    model: dict[str, Any]  # as `identity.describe` gives it
    first_params: dict[str, Any]  # before any `set_params`
    params: dict[str, Any]
    clock: Clock | None
    snapshot: Snapshot


def write(path: str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    """Replace the file in one step, so that a process killed meanwhile leaves the old one whole."""
    numbers = checkpoint.snapshot._asdict()
    arrays = {
        name: array for name in ("x", "log_weights") if (array := numbers.pop(name)) is not None
    }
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
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> Checkpoint:
    with Path(path).open("rb") as file:
        try:
            with np.load(file) as archive:
                header = json.loads(archive["header"].tobytes())
                version = header["version"] if header["format"] == FORMAT else None
                if version == VERSION:
                    return _parse(header, archive)
        except MemoryError:
            raise
        except Exception as error:  # zipfile, NumPy and json each have their own
            raise ValueError(
                f"{path} is damaged, cut short, or no fastcmv checkpoint ({type(error).__name__}); "
                "load an earlier one"
            ) from error
    raise ValueError(
        f"{path} has checkpoint version {version}, but this fastcmv reads version {VERSION}; "
        "upgrade fastcmv"
    )


def _parse(header: dict[str, Any], archive: Any) -> Checkpoint:
    x, numbers = archive["x"], header["snapshot"]
    log_weights = archive["log_weights"] if header["weighted"] else None
    if len(x) != header["options"]["n_particles"]:
        raise ValueError("the arrays do not match the header")
    clock = header["clock"] and Clock.from_json(header["clock"])
    header |= {"clock": clock, "snapshot": Snapshot(x, log_weights, **numbers)}
    return Checkpoint(*(header[name] for name in Checkpoint._fields))
