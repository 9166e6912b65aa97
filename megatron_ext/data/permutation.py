"""Keyed permutations that need no table. This arithmetic is a stored format: see ORDER_VERSION."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

ORDER_VERSION = 1

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 6
_SMALL = 1024  # a Feistel network over few bits is visibly uneven, so up to here hashes are sorted instead


def mix(value: Any) -> Any:
    """The SplitMix64 finaliser, of an int or a uint64 array."""
    if isinstance(value, int):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
        return value ^ value >> 31
    value = value ^ value >> np.uint64(30)
    value *= np.uint64(0xBF58476D1CE4E5B9)
    value ^= value >> np.uint64(27)
    value *= np.uint64(0x94D049BB133111EB)
    value ^= value >> np.uint64(31)
    return value


def derive(*parts: int) -> int:
    """Hash whole numbers into one 64-bit key."""
    key = 0
    for part in parts:
        key = mix((mix(key + _GOLDEN & _MASK) ^ int(part)) & _MASK)
    return key


def hashes(key: int, values: NDArray[np.int64]) -> NDArray[np.uint64]:
    result: NDArray[np.uint64] = mix(values.view(np.uint64) * np.uint64(_GOLDEN) + np.uint64(key))
    return result


def permute(values: NDArray[np.int64], size: int, key: int, *, inverse: bool = False) -> NDArray[np.int64]:
    """Where the permutation of range(size) that `key` selects sends `values`."""
    if size <= _SMALL:
        table = _table(size, key)
        return (np.argsort(table) if inverse else table)[values]
    network = _Feistel(size, key, inverse)
    if len(values) <= 12:  # below this, NumPy's cost for each call outweighs its speed
        return np.array([network.walk(value) for value in values.tolist()], np.int64)
    result = network(values.astype(np.uint64))
    outside = np.flatnonzero(result >= size)
    while len(outside) > 12:
        result[outside] = network(result[outside])
        outside = outside[result[outside] >= size]
    result[outside] = [network.walk(value) for value in result[outside].tolist()]
    permuted: NDArray[np.int64] = result.astype(np.int64)
    return permuted


@lru_cache(maxsize=64)
def _table(size: int, key: int) -> NDArray[np.int64]:
    return np.argsort(hashes(key, np.arange(size)), kind="stable")


class _Feistel:
    """A permutation of the smallest power of two that holds `size`; rounds change the two halves in turn."""

    def __init__(self, size: int, key: int, inverse: bool) -> None:
        bits = (size - 1).bit_length()
        self.size, self.low_bits = size, bits // 2
        self.masks = ((1 << bits - self.low_bits) - 1, (1 << self.low_bits) - 1)
        rounds = [(number % 2, mix(key + (number + 1) * _GOLDEN & _MASK)) for number in range(_ROUNDS)]
        self.rounds = rounds[::-1] if inverse else rounds

    def __call__(self, value: Any) -> Any:
        halves = [value >> self.low_bits, value & self.masks[1]]
        for side, key in self.rounds:
            halves[side] = halves[side] ^ mix(halves[1 - side] ^ key) & self.masks[side]
        return halves[0] << self.low_bits | halves[1]

    def walk(self, value: int) -> int:
        """Follow the cycle until it is back inside range(size)."""
        while (value := self(value)) >= self.size:
            pass
        return value
