"""A filter on disk: a NumPy ``.npz`` archive with a JSON header, and no pickle.

docs/streams.md gives the format. Arrays pass in pieces, so that a cloud spread over MPI ranks needs
no room on any one of them. Every member is read to its end, where zipfile checks its CRC-32.
"""

import contextlib
import glob
import json
import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from fastcmv._data.clock import Clock
from fastcmv._engine.cloud import Snapshot
from fastcmv._numba.arrays import Floats

FORMAT = "fastcmv checkpoint"
VERSION = 2
PIECE = 2**20  # numbers moved at a time: 8 MB hides the cost of a call, and is little to hold

FilePath = str | os.PathLike[str]
Header = dict[str, Any]


class Checkpoint(NamedTuple):
    options: dict[str, Any]  # the fields of `Options` but ``record``, and the seed
    records: list[str]
    model: dict[str, Any]  # as `identity.describe` gives it
    first_params: dict[str, Any]  # before any `set_params`
    params: dict[str, Any]
    clock: Clock | None
    snapshot: Snapshot


def migrate_version_1(header: Header) -> Header:
    """The header that version 2 would have written for the same filter.

    An option that version 1 lacks takes today's default unless it is set here. A ``dt`` of None is
    kept: it meant one step a gap, and such a filter goes on with automatic steps.
    """
    migrated = dict(header, version=2)
    migrated["arrays"] = ["x", "log_weights"] if migrated.pop("weighted") else ["x"]
    migrated["snapshot"] = header["snapshot"] | {"memory": {}}
    migrated["options"] = header["options"] | {"method": "bootstrap"}
    return migrated


def arrays_of(snapshot: Snapshot) -> dict[str, Floats]:
    """All that has a row for each particle, by its name in the archive."""
    arrays = {"x": snapshot.x}
    if snapshot.log_weights is not None:
        arrays["log_weights"] = snapshot.log_weights
    return arrays | {f"attached.{name}": array for name, array in snapshot.attached.items()}


def pieces(size: int) -> Iterator[slice]:
    return (slice(first, min(first + PIECE, size)) for first in range(0, size, PIECE))


def _own_pieces(array: Floats) -> Iterator[Floats]:
    flat = array.ravel()
    return (flat[piece] for piece in pieces(flat.size))


def write(
    path: FilePath,
    saved: Checkpoint,
    gather: Callable[[Floats], Iterable[Floats]] = _own_pieces,
) -> None:
    """``gather`` turns an array of the snapshot into the flat pieces of the whole cloud's."""
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("header.npy", "w", force_zip64=True) as member:
            npy.write_array(member, np.frombuffer(_header_text(saved).encode(), np.uint8))
        for name, array in arrays_of(saved.snapshot).items():
            shape = (saved.options["n_particles"], *array.shape[1:])
            layout = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, layout)
                for piece in gather(array):
                    member.write(piece.tobytes())


def _header_text(saved: Checkpoint) -> str:
    numbers = saved.snapshot._asdict()
    del numbers["x"], numbers["log_weights"], numbers["attached"]
    header = saved._asdict() | {
        "format": FORMAT,
        "version": VERSION,
        "arrays": list(arrays_of(saved.snapshot)),
        "clock": saved.clock and saved.clock.to_json(),
        "snapshot": numbers,
    }
    return json.dumps(header, default=lambda array: array.tolist())


@contextlib.contextmanager
def _replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A new file that takes the old one's place and mode in one step, once it is whole.

    A process that is killed cannot remove its unfinished file, so the next save that succeeds does.
    """
    target = Path(path).resolve()
    replaced = _stamp(target)
    earlier = list(target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.part"))
    unfinished = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        with unfinished.open("xb") as file:
            if replaced:
                shutil.copymode(target, unfinished)
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    except FileNotFoundError:
        # A save that began later and ended sooner has removed ours, and rightly has the last word.
        if _stamp(target) in (None, replaced):
            raise
    finally:
        unfinished.unlink(missing_ok=True)
    for leftover in earlier:
        with contextlib.suppress(OSError):  # it is gone already, or another user's
            leftover.unlink()


def _stamp(file: Path) -> tuple[int, int] | None:
    """What changes when the file is replaced."""
    if not file.exists():
        return None
    status = file.stat()
    return status.st_ino, status.st_mtime_ns


def read(path: FilePath) -> Checkpoint:
    with opened(path) as (header, archive), reporting_damage(path):
        return parse(header, lambda name: _read_array(archive, name))


@contextlib.contextmanager
def reporting_damage(path: FilePath) -> Iterator[None]:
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
def opened(path: FilePath) -> Iterator[tuple[Header, zipfile.ZipFile]]:
    """The header, brought up to today's version, and the archive."""
    with Path(path).open("rb") as file:
        with reporting_damage(path):
            archive = zipfile.ZipFile(file)
            header = json.loads(_read_array(archive, "header").tobytes())
            if header["format"] != FORMAT:
                raise ValueError("another format")
            if header["version"] == 1:
                header = migrate_version_1(header)
        if header["version"] != VERSION:
            raise ValueError(
                f"{path} has checkpoint version {header['version']}, but this fastcmv reads up to "
                f"version {VERSION}; upgrade fastcmv"
            )
        yield header, archive


class ArrayReader:
    """A member of the archive, whose numbers are read in order."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        entry = archive.getinfo(f"{name}.npy")
        self._member = archive.open(entry)
        npy.read_magic(self._member)
        self.shape, by_columns, self.dtype = npy.read_array_header_1_0(self._member)
        # Otherwise the last number would not be the member's end, and the CRC would go unchecked.
        size = self._member.tell() + math.prod(self.shape) * self.dtype.itemsize
        if size != entry.file_size or by_columns:
            raise ValueError(f"{name} is not laid out as it was written")

    def read(self, piece: slice) -> Floats:
        count = piece.stop - piece.start
        return np.frombuffer(self._member.read(count * self.dtype.itemsize), self.dtype, count)


def _read_array(archive: zipfile.ZipFile, name: str) -> Floats:
    reader = ArrayReader(archive, name)
    flat = np.empty(math.prod(reader.shape), reader.dtype.newbyteorder("="))
    for piece in pieces(flat.size):
        flat[piece] = reader.read(piece)
    return flat.reshape(reader.shape)


def parse(header: Header, fetch: Callable[[str], Floats]) -> Checkpoint:
    """``fetch`` reads an array of the archive, or this process's part of it."""
    arrays = {name: fetch(name) for name in header["arrays"]}
    x = arrays.pop("x")
    log_weights = arrays.pop("log_weights", None)
    attached = {name.removeprefix("attached."): array for name, array in arrays.items()}
    fields: Header = header | {
        "clock": header["clock"] and Clock.from_json(header["clock"]),
        "snapshot": Snapshot(x, log_weights, attached=attached, **header["snapshot"]),
    }
    return Checkpoint(*(fields[name] for name in Checkpoint._fields))
