"""Random choices that follow from the seed and their place in a run, so that a resumed run makes the same ones."""

import zlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def seeded(seed: int, *keys: object) -> np.random.Generator:
    return np.random.default_rng([seed, *(zlib.crc32(str(key).encode()) for key in keys)])


@lru_cache(maxsize=32)
def epoch_order(seed: int, epoch: int, views: int) -> NDArray[np.int64]:
    return seeded(seed, "order", epoch).permutation(views)
