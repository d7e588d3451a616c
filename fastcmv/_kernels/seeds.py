"""From a user's seed to the keys of independent streams."""

import enum
import hashlib
import numbers
import secrets

import numpy as np


class Stream(enum.IntEnum):
    """Uses of one seed that must not share noise."""

    FILTER = 0
    TRUTH = 1
    LAW = 2
    KERNEL = 3
    FORECAST = 4


def settle_seed(seed: int | None) -> int:
    """The seed itself, or a fresh one from the operating system."""
    if seed is None:
        return secrets.randbits(63)
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(f"seed must be an integer of 0 or more, or None; got {seed!r}")
    return int(seed)


def stream_key(seed: int, stream: int) -> int:
    """A Philox key. Hashing keeps neighbouring seeds unrelated."""
    digest = hashlib.blake2b(f"{seed:x} {int(stream)}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def generator(key: int, block: int) -> "np.random.Generator":
    """NumPy's generator, for plain Python code that draws one block of particles."""
    return np.random.default_rng([key % 2**64, block])
