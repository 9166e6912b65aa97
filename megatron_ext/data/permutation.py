"""Keyed permutations that need no table. This arithmetic is a stored format: see ORDER_VERSION."""

from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

ORDER_VERSION = 1
"""Checkpoints depend on the sample order. Any change to it needs a new version, and must keep the old ones."""

_64_BITS = 2**64 - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # SplitMix64's increment, followed by its two multipliers
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
_SECOND_MULTIPLIER = 0x94D049BB133111EB
_ROUNDS = 6
_LARGEST_TABLE = 1024  # a Feistel network over few bits is visibly uneven, so up to here hashes are sorted instead
_FEW_VALUES = 12  # up to here, NumPy's cost for each call outweighs its speed

Words = TypeVar("Words", int, NDArray[Any])  # one 64-bit word, or a uint64 array of them


def mix(value: Words) -> Words:
    """The SplitMix64 finaliser, of an int or of each entry of a uint64 array."""
    if isinstance(value, int):
        value = ((value ^ (value >> 30)) * _FIRST_MULTIPLIER) & _64_BITS
        value = ((value ^ (value >> 27)) * _SECOND_MULTIPLIER) & _64_BITS
        return value ^ (value >> 31)
    else:
        mixed: np.ndarray = value ^ (value >> np.uint64(30))
        mixed *= np.uint64(_FIRST_MULTIPLIER)
        mixed ^= mixed >> np.uint64(27)
        mixed *= np.uint64(_SECOND_MULTIPLIER)
        mixed ^= mixed >> np.uint64(31)
        return mixed


def derive(*parts: int) -> int:
    """Hash whole numbers into one 64-bit key."""
    key = 0
    for part in parts:
        key = mix((key + _GOLDEN_RATIO) & _64_BITS)
        key = mix((key ^ int(part)) & _64_BITS)
    return key


def hashes(key: int, values: NDArray[np.int64]) -> NDArray[np.uint64]:
    """A keyed 64-bit hash of each value."""
    states: NDArray[np.uint64] = values.view(np.uint64) * np.uint64(_GOLDEN_RATIO) + np.uint64(key)
    return mix(states)


def permute(values: NDArray[np.int64], size: int, key: int, *, inverse: bool = False) -> NDArray[np.int64]:
    """Where the permutation of range(size) that `key` selects sends `values`; with `inverse`, whence they came."""
    if size <= _LARGEST_TABLE:
        table = _table(size, key)
        if inverse:
            table = np.argsort(table)
        return table[values]
    network = _Feistel(size, key, inverse)
    if len(values) <= _FEW_VALUES:
        return np.array([network.walk(value) for value in values.tolist()], np.int64)
    return network.walk_all(values)


@lru_cache(maxsize=64)
def _table(size: int, key: int) -> NDArray[np.int64]:
    return np.argsort(hashes(key, np.arange(size)), kind="stable")


class _Feistel:
    """A permutation of the smallest power of two that holds `size`. Its rounds change the two halves in turn.

    A result of `size` or more is sent through the network again until it is inside. That is called cycle walking,
    and it makes a permutation of range(size).
    """

    def __init__(self, size: int, key: int, inverse: bool) -> None:
        bits = (size - 1).bit_length()
        self._size = size
        self._low_bits = bits // 2
        self._low_mask = (1 << self._low_bits) - 1
        self._high_mask = (1 << (bits - self._low_bits)) - 1
        self._rounds = [(number, mix((key + (number + 1) * _GOLDEN_RATIO) & _64_BITS)) for number in range(_ROUNDS)]
        if inverse:
            self._rounds.reverse()

    def walk(self, value: int) -> int:
        """Permute one value."""
        value = self._apply(value)
        while value >= self._size:
            value = self._apply(value)
        return value

    def walk_all(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """Permute many values. The last few that are still outside continue one by one."""
        result = self._apply(values.astype(np.uint64))
        outside = np.flatnonzero(result >= self._size)
        while len(outside) > _FEW_VALUES:
            result[outside] = self._apply(result[outside])
            outside = outside[result[outside] >= self._size]
        result[outside] = [self.walk(value) for value in result[outside].tolist()]
        return result.astype(np.int64)

    def _apply(self, value: Words) -> Words:
        high: Words = value >> self._low_bits
        low: Words = value & self._low_mask
        for number, key in self._rounds:
            if number % 2 == 0:
                high = high ^ (mix(low ^ key) & self._high_mask)
            else:
                low = low ^ (mix(high ^ key) & self._low_mask)
        joined: Words = (high << self._low_bits) | low
        return joined
