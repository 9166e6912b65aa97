"""From the losses of a step's samples to those of its sources, and to the samples that stand out."""

import math

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.source import Source
from megatron_ext.step.metric_sums import mean
from megatron_ext.train.results import SourceLoss

_WORST_SAMPLES = 16
_TOLERANCE = 1e-2  # far above the rounding of a sum in 16 bits


class Attribution:
    """For one run's training data. `samples` is `StepOutput.samples`, and `start` the position of the first."""

    def __init__(self, data: Source) -> None:
        self._data = data
        self._names = list(data.corpora())

    def by_source(self, samples: NDArray[np.float64], start: int, loss: float, tokens: float) -> dict[str, SourceLoss]:
        """Empty if the samples do not add up to the step's `loss`, as under some loss functions of the user's."""
        if len(self._names) == 1:
            return {self._names[0]: SourceLoss(loss, round(tokens))}
        summed, counted = samples.sum(1).tolist()
        if counted != tokens or (math.isfinite(loss) and not math.isclose(summed, loss * tokens, rel_tol=_TOLERANCE)):
            return {}
        numbers = self._data.source_numbers(np.arange(start, start + samples.shape[1]))
        losses, counts = (np.bincount(numbers, row).tolist() for row in samples)
        return {
            self._names[number]: SourceLoss(mean(losses[number], counts[number]), round(counts[number]))
            for number in sorted(set(numbers.tolist()))
        }

    def worst(self, samples: NDArray[np.float64], start: int) -> dict[int, float]:
        """The mean loss by position, highest first. NaN counts as the highest."""
        losses, tokens = samples
        rows = np.flatnonzero(tokens)
        means = losses[rows] / tokens[rows]
        order = np.argsort(-np.nan_to_num(means, nan=np.inf), kind="stable")[:_WORST_SAMPLES]
        return dict(zip((start + rows[order]).tolist(), means[order].tolist(), strict=True))
