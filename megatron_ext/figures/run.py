"""The picture of `report`: loss, gradient norm, batch size and skipped steps."""

import itertools
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from megatron_ext.figures.panels import label, panels
from megatron_ext.runfolder import metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STRETCHES = 2000  # about two for each pixel of a panel's width


class Curve:
    """A value for each of some steps, in arrays: a run may have millions."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("d")

    def add(self, step: int, value: float | None) -> None:
        self.steps.append(step)
        self.values.append(math.nan if value is None else value)

    def outline(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps and values that show in a picture: of each stretch, the first, lowest, highest and last.

        No spike is lost. matplotlib would need hundreds of bytes for each point of the whole curve.
        """
        steps = np.frombuffer(self.steps, np.int64)
        values = np.frombuffer(self.values)
        if len(steps) <= 4 * _STRETCHES:
            return steps, values
        kept = []
        for start, stop in itertools.pairwise(np.linspace(0, len(steps), _STRETCHES + 1, dtype=int)):
            stretch = values[start:stop]
            kept += [start, stop - 1]
            if not np.isnan(stretch).all():
                kept += [start + np.nanargmin(stretch), start + np.nanargmax(stretch)]
        indices = np.unique(kept)
        return steps[indices], values[indices]


@dataclass
class RunCurves:
    """A run's log as curves. `evaluations` is keyed by set, and `skipped` has the steps for each reason."""

    loss: Curve = field(default_factory=Curve)
    grad_norm: Curve = field(default_factory=Curve)
    batch_size: Curve = field(default_factory=Curve)
    evaluations: defaultdict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    skipped: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def read(cls, folder: Path) -> Self:
        curves = cls()
        for row in metrics.read(folder):
            if isinstance(row, metrics.EvaluationRow):
                curves.evaluations[row.set].add(row.step, row.valid_loss)
                continue
            curves.loss.add(row.step, row.loss)
            curves.grad_norm.add(row.step, row.grad_norm)
            curves.batch_size.add(row.step, row.batch_size)
            if row.skipped:
                curves.skipped[row.skipped].append(row.step)
        return curves


def draw_run(curves: RunCurves, path: str) -> None:
    titles = ["loss", "gradient norm", "global batch size", "skipped steps"]
    with panels(path, titles, "step") as (loss, norm, size, skips):
        loss.plot(*curves.loss.outline(), linewidth=1, label=label("train"))
        for name, curve in curves.evaluations.items():
            loss.plot(*curve.outline(), "o-", label=label(name))
        norm.semilogy(*curves.grad_norm.outline(), linewidth=1)
        size.step(*curves.batch_size.outline(), where="post")
        size.set_ylim(bottom=0)
        _draw_skips(curves, skips)


def _draw_skips(curves: RunCurves, panel: "Axes") -> None:
    for row, steps in enumerate(curves.skipped.values()):
        spacing = max(1, curves.loss.steps[-1] // _STRETCHES)  # closer marks would cover one another
        _, apart = np.unique(np.asarray(steps) // spacing, return_index=True)
        panel.plot(np.asarray(steps)[apart], np.full(len(apart), row), "x", color="tab:red")
    reasons = list(curves.skipped) or ["none"]
    panel.set_yticks(range(len(reasons)), reasons)
    panel.set_ylim(-1, len(reasons))
