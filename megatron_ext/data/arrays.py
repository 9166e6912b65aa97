"""Small NumPy routines that let a whole batch be located at once, with no loop over its samples."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from megatron_ext.corpus.pair import Ints
from megatron_ext.errors import ConfigError


def as_positions(positions: ArrayLike) -> Ints:
    """A user's sample positions as an int64 array, or a `ConfigError`."""
    if isinstance(positions, range):
        array = np.arange(positions.start, positions.stop, positions.step)
    else:
        array = np.asarray(positions)
    all_valid = array.size == 0 or (array.dtype.kind in "iu" and array.min() >= 0 and array.max() < 2**63)
    if array.ndim != 1 or not all_valid:
        raise ConfigError(f"positions are a flat sequence of whole numbers from 0 to 2^63 - 1; got {positions!r:.60}.")
    return array.astype(np.int64, copy=False)


def expand_ranges(first: Ints, last: Ints) -> tuple[Ints, Ints]:
    """Spell out inclusive ranges: for each member, the number of its range and its value.

    The ranges 5 to 7 and 2 to 3 give [0, 0, 0, 1, 1] and [5, 6, 7, 2, 3].
    """
    counts = last - first + 1
    members_before = np.cumsum(counts) - counts
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (first - members_before)[owners]


def group_by(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key in ascending order, with the indices that hold it."""
    if not len(keys):
        return
    order = np.argsort(keys, kind="stable")
    group_starts = np.flatnonzero(np.diff(keys[order])) + 1
    for indices in np.split(order, group_starts):
        yield int(keys[indices[0]]), indices
