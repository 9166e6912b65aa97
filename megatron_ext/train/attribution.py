"""From the losses of a step's samples to those of its sources, and to the samples that stand out."""

import math
from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_ext.data.arrays import as_positions
from megatron_ext.data.source import Source
from megatron_ext.step.metric_sums import mean
from megatron_ext.train.results import SourceLoss

_WORST_SAMPLES = 16
_LOCATED_AT_ONCE = 4096  # positions; a few take nearly as long
_TOLERANCE = 1e-2  # far above the rounding of a sum in 16 bits


class Attribution:
    """For one run's training data. `samples` is `StepOutput.samples`, and `start` the position of the first."""

    def __init__(self, data: Source) -> None:
        self._data = data
        self._names = list(data.counts(0))
        self._located = range(0)  # the positions whose sources are at hand
        self._numbers: list[int] = []

    def by_source(self, samples: NDArray[np.float64], start: int, loss: float, tokens: float) -> dict[str, SourceLoss]:
        """Empty if the samples do not add up to the step's `loss`, as under some loss functions of the user's."""
        if len(self._names) == 1:
            return {self._names[0]: SourceLoss(loss, round(tokens))}
        losses: defaultdict[int, float] = defaultdict(float)
        counts: defaultdict[int, float] = defaultdict(float)
        for number, summed, counted in zip(self._sources_of(start, samples.shape[1]), *samples.tolist(), strict=True):
            losses[number] += summed
            counts[number] += counted
        adds_up = not math.isfinite(loss) or math.isclose(sum(losses.values()), loss * tokens, rel_tol=_TOLERANCE)
        if sum(counts.values()) != tokens or not adds_up:
            return {}
        return {
            self._names[each]: SourceLoss(mean(losses[each], counts[each]), round(counts[each]))
            for each in sorted(counts)
        }

    def _sources_of(self, start: int, count: int) -> list[int]:
        if start not in self._located or start + count > self._located.stop:
            stop = start + max(count, _LOCATED_AT_ONCE)
            self._located = range(start, min(stop, self._data.limit or stop))
            self._numbers = self._data.source_numbers(as_positions(self._located)).tolist()
        first = start - self._located.start
        return self._numbers[first : first + count]

    def worst(self, samples: NDArray[np.float64], start: int) -> dict[int, float]:
        """The mean loss by position, highest first."""
        losses, tokens = samples
        rows = np.flatnonzero(tokens)
        return highest(start + rows, losses[rows] / tokens[rows], _WORST_SAMPLES)


def highest(positions: ArrayLike, losses: ArrayLike, count: int) -> dict[int, float]:
    """So many of the losses by position, highest first. NaN counts as the highest."""
    positions, losses = np.asarray(positions), np.asarray(losses)
    order = np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable")[:count]
    return dict(zip(positions[order].tolist(), losses[order].tolist(), strict=True))
